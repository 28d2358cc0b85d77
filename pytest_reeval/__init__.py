"""Evaluate coding agents with pytest."""
