"""Fetches workspaces, skills and plugins from git, npm and marketplaces."""
