"""The only code that touches the private state of pytest, xdist, execnet and other plugins.

Each file is named after the project whose state it touches. When a new release of one of them
breaks this plugin, look here first.
"""
