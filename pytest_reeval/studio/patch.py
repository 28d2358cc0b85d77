"""A git patch as files and numbered lines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_reeval.common.text import clip

MAX_LINE = 2_000

_HUNK = re.compile(r"@@ -(\d{1,12})(?:,\d+)? \+(\d{1,12})")
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|["\\])')
_NOTES = {
    "new file mode": "added",
    "deleted file mode": "deleted",
    "new mode": "mode changed",
    "GIT binary patch": "binary",
}


@dataclass(eq=False)
class PatchFile:
    number: int
    path: str
    notes: tuple[str, ...] = ()
    added: int = 0
    removed: int = 0


class PatchLine(NamedTuple):
    file: PatchFile
    kind: Literal["file", "hunk", "add", "del", "same"]
    old: int | None = None
    new: int | None = None
    text: str = ""

    @property
    def weight(self) -> int:
        return (1_000 if self.kind == "file" else 100) + len(self.text)


def lines_of(patch: bytes) -> Iterator[PatchLine]:
    """Each file starts with a line of the kind "file". Its counts are whole only at the end."""
    file, in_hunk, old, new = None, False, 0, 0
    for text in patch.decode(errors="replace").split("\n"):
        if text.startswith("diff --git "):
            file, in_hunk = PatchFile(file.number + 1 if file else 1, _path(text)), False
            yield PatchLine(file, "file")
        elif not file or not text:
            continue
        elif text[0] == "@" and (hunk := _HUNK.match(text)):
            in_hunk, old, new = True, int(hunk[1]), int(hunk[2])
            yield PatchLine(file, "hunk", text=clip(text, MAX_LINE))
        elif not in_hunk:
            file.notes += tuple(note for start, note in _NOTES.items() if text.startswith(start))
        else:
            mark, rest = text[0], clip(text[1:].removesuffix("\r"), MAX_LINE)
            if mark == "+":
                yield PatchLine(file, "add", None, new, rest)
                new, file.added = new + 1, file.added + 1
            elif mark == "-":
                yield PatchLine(file, "del", old, None, rest)
                old, file.removed = old + 1, file.removed + 1
            elif mark == " ":
                yield PatchLine(file, "same", old, new, rest)
                old, new = old + 1, new + 1
            else:
                yield PatchLine(file, "hunk", text=rest.strip())


def _path(header: str) -> str:
    """Renames are not detected, so the header has one name twice, which may hold spaces."""
    names = header.removeprefix("diff --git ")
    name = names[len(names) // 2 + 1 :]
    if name.startswith('"'):
        name = _ESCAPE.sub(_unescaped, name[1:-1].encode()).decode(errors="replace")
    return clip(name.removeprefix("b/"), MAX_LINE)


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)]) if escape[1].isdigit() else escape[1]
