"""Making sense of stored runs: by rule, by a model, and for a coding agent over MCP."""
