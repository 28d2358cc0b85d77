"""Asks a model about an agent's work: what it is shown, the prompt, and reading its answer."""
