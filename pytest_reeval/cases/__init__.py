"""Skill evals that are written in YAML, in the file format of skill-lens.

`locate` recognises a file, `reading` makes `Case`s of it, and `suite` turns them into the markers
and the body of an ordinary eval. That body is in `checks`.
"""
