"""Digests of all that an eval depends on, which show what changed between two runs."""
