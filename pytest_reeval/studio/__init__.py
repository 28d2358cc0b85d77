"""Stored runs as web pages, served on loopback or written to a folder."""
