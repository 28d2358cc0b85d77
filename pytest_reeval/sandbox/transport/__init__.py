"""The one stream into a sandbox, and the connections that it carries."""
