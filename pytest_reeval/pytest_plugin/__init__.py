"""The pytest side: options, collection, scheduling and reporting."""
