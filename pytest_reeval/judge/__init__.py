"""Asking a model about an agent's work."""
