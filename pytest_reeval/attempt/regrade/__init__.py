"""Restoring an attempt's stored work, to grade it without its agent."""
