"""Reads, queries, compares and records stored runs. Start with `archive.Archive`."""
