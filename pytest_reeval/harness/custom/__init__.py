"""Harnesses for an agent that the user brings: by ACP, a command, a function or a bare model."""
