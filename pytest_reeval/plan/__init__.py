"""From config and markers to the attempts that a run will make."""
