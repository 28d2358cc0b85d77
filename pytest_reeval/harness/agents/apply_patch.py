"""The patches that OpenAI's models write and edit files with."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_reeval.harness.reader import Json

_HEADING = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n?", re.MULTILINE)
_ADDED = re.compile(r"^\+(.*\n)", re.MULTILINE)


def changes(patch: str) -> Iterator[tuple[str, Json]]:
    """Yield the canonical tool and its input for each file in a patch."""
    pieces = _HEADING.split(patch)
    for action, path, body in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        if action == "Add":
            yield "write", {"path": path.strip(), "content": "".join(_ADDED.findall(body))}
        else:
            yield "edit", {"path": path.strip(), "patch": body.partition("*** End Patch")[0]}
