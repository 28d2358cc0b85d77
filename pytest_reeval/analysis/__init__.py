"""Explain stored runs: by rules, by a model, and to a coding agent over MCP."""
