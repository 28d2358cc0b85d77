"""Telling case files from other tools' YAML. Any suite may run this, so it imports little."""

from __future__ import annotations

import re
from pathlib import Path

_KEY = rb"""(?:(?:^|\r)[ \t-]*|[{,][ \t]*)["']?(%s)["']?[ \t]*:"""
_SIGNS = (b"cases", b"task|sessions", b"assertions|trajectory|rubric|budget")
_LOOKED_AT = 2**20


def skill_of(path: Path) -> Path | None:
    """The folder of the skill that a file is beside, or in whose `evals` it is."""
    folders = [path.parent, *(each.parent for each in path.parents if each.name == "evals")]
    return next((folder for folder in folders if (folder / "SKILL.md").is_file()), None)


def is_case_file(path: Path, *, is_asked_for: bool = False) -> bool:
    """By its place, and by its keys: any two of three, so that a typo in one hides no file."""
    is_named = path.stem.endswith(".eval")
    if not (is_named or (path.parent.name == "evals" and skill_of(path) == path.parent.parent)):
        return False
    if is_asked_for:
        return True
    try:
        with path.open("rb") as file:
            # Without its BOM and zeros, UTF-16 is recognised too, and can then be refused.
            text = file.read(_LOOKED_AT).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except OSError:
        return skill_of(path) is not None
    has_cases, has_task, has_check = (bool(re.search(_KEY % s, text, re.M)) for s in _SIGNS)
    if has_cases and has_task:
        return True
    signs = has_cases + has_task + has_check + is_named
    return signs >= 2 and (has_cases or has_check) and skill_of(path) is not None
