"""The supervisor's records of the workspace: taking marks, reading them back and checking them."""
