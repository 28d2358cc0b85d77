"""Skill evals that are written in YAML, in the file format of skill-lens."""
