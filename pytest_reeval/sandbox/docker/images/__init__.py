"""Building the images that containers start from."""

DEFAULT_BASE = "node:22-bookworm-slim"
REPOSITORY = "pytest-reeval"
"""The repository in which every layer that is built here is tagged."""
