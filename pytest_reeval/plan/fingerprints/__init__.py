"""Digests of all that an eval depends on, by which a change between two runs is named."""
