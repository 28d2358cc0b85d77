"""Sandboxes that need no engine: bubblewrap, and a temporary folder."""
