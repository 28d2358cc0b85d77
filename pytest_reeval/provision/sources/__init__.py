"""Fetching from git, npm and marketplaces, and the cache of what was fetched."""
