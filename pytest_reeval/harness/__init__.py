"""Harnesses run an agent in a sandbox, and turn what it does into a transcript."""
