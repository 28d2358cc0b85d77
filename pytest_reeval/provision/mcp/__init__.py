"""Mock MCP servers, and the servers that plugins bring."""
