"""A scripted model, and conformance suites for sandboxes and harnesses."""
