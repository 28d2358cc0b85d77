"""Shows stored runs as web pages, which are served on loopback or written to a folder."""
