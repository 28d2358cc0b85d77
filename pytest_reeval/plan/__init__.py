"""Planning: how the config and the markers become the attempts that a run will make."""
