"""Giving each attempt its own output, with secrets masked."""
