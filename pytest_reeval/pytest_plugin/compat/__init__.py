"""The only code that touches the private state of pytest, xdist, execnet and other plugins."""
