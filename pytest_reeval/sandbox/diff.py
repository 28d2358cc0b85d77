"""What changed in a workspace."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from pytest_reeval.sandbox.supervisor.terms import TRUNCATED, WHOLE

Status = Literal["added", "modified", "deleted"]

_STATUSES: dict[bytes, Status] = {
    b"A": "added",
    b"M": "modified",
    b"T": "modified",
    b"D": "deleted",
}
_CHANGE = re.compile(rb":[0-9a-f ]+([AMTD])\0([^\0]+)\0")


@dataclass(frozen=True)
class Change:
    path: str
    """Relative to the workspace. Bytes that are not UTF-8 are held as by `os.fsdecode`."""

    status: Status


@dataclass(frozen=True)
class Diff:
    files: tuple[Change, ...] = ()
    raw: bytes = b""
    """A binary patch, for `git apply`."""

    truncated: bool = False
    """Whether the patch leaves out files, for their size. `files` has them all even so."""

    @property
    def patch(self) -> str:
        return self.raw.decode(errors="replace")


def parse_diff(output: bytes) -> Diff:
    """Read what the supervisor's `diff` prints. Raises `ValueError`."""
    files = []
    position = 0
    while change := _CHANGE.match(output, position):
        files.append(Change(parse_path(change[2]), _STATUSES[change[1]]))
        position = change.end()
    if output[position : position + 1] != b"\0" or output[-1:] not in (WHOLE, TRUNCATED):
        raise ValueError("a diff that cannot be read")
    return Diff(tuple(files), output[position + 1 : -1], output.endswith(TRUNCATED))


def parse_path(path: bytes) -> str:
    """Read a path that the sandbox says is in its workspace. Raises `ValueError`."""
    if {b"", b".", b".."} & set(path.split(b"/")):
        raise ValueError("a path outside the workspace")
    return path.decode(errors="surrogateescape")
