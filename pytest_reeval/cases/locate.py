"""Telling case files from other YAML. Suites without evals run this too, so it imports little."""

from __future__ import annotations

import re
from pathlib import Path

_KEY = rb"""(?:(?:^|\r)[ \t-]*|[{,][ \t]*)["']?(%s)["']?[ \t]*:"""
_KEY_GROUPS = (b"cases", b"task|sessions", b"assertions|trajectory|rubric|budget")
_MAX_READ_BYTES = 2**20


def skill_of(path: Path) -> Path | None:
    """Return the folder of the skill that a file is beside, or in whose `evals` folder it is."""
    folders = [path.parent, *(each.parent for each in path.parents if each.name == "evals")]
    return next((folder for folder in folders if (folder / "SKILL.md").is_file()), None)


def is_case_file(path: Path, *, is_asked_for: bool = False) -> bool:
    """Return whether a YAML file holds cases, going by its place and by its keys.

    Two signs are enough, so that a typo in one key does not hide a file.
    """
    is_named = path.stem.endswith(".eval")
    if not (is_named or (path.parent.name == "evals" and skill_of(path) == path.parent.parent)):
        return False
    if is_asked_for:
        return True
    try:
        with path.open("rb") as file:
            # Dropping the BOM and the zeros lets a UTF-16 file be recognised, and refused later.
            text = file.read(_MAX_READ_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except OSError:
        return skill_of(path) is not None
    has_cases, has_task, has_check = (bool(re.search(_KEY % s, text, re.M)) for s in _KEY_GROUPS)
    if has_cases and has_task:
        return True
    signs = has_cases + has_task + has_check + is_named
    return signs >= 2 and (has_cases or has_check) and skill_of(path) is not None
