"""Stored runs: reading, querying, comparing and recording them. `archive.Archive` is the way in."""
