"""Turning declared services into servers that are ready beside a sandbox."""
