"""Functions that look into a file that may be too large to send to the host."""

from __future__ import annotations

import codecs
import marshal
import os
import resource

from .constants import FOUND
from .files import chunks, open_regular
from .paths import SandboxPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

MAX_REGEX_BYTES = 3 << 30
"""The memory that a regular expression may use, up to three quarters of the sandbox's limit."""


def read_ends(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO, path: str, limit: int) -> None:
    """Print how many bytes are left out of the middle, FOUND, and at most `limit` bytes."""
    sandbox.act_as_agent()
    if file := open_regular(path):
        with open(os.dup(file.fileno()), "rb") as buffered, file:
            left_out = max(0, os.fstat(file.fileno()).st_size - limit)
            out.write(b"%d%s" % (left_out, FOUND))
            if left_out:
                out.write(buffered.read(limit // 2))
                buffered.seek(left_out, os.SEEK_CUR)
                limit -= limit // 2
            while limit and (chunk := buffered.read(min(limit, 1 << 16))):
                limit -= out.write(chunk)


def search(
    sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO, path: str, flags: int | None, plain: bool
) -> None:
    """Print 1 if the file has the pattern on stdin, 0 if not, or else why the search failed.

    The pattern is a regular expression if it has `flags`. With `plain`, a BOM and the CR of each
    CRLF are dropped first.
    """
    pattern: str = marshal.load(stdin)
    room = min(MAX_REGEX_BYTES, sandbox.memory_limit() * 3 // 4 or MAX_REGEX_BYTES)
    sandbox.act_as_agent()
    file = open_regular(path)
    if file is None:
        out.write(b"0")
    elif flags is None:
        out.write(b"%d" % _contains(_text(file, plain), pattern))
    else:
        out.write(_matches(_text(file, plain), pattern, flags, room))


def _text(file: BinaryIO, plain: bool) -> Iterator[str]:
    pieces = codecs.iterdecode(chunks(file), "utf-8-sig" if plain else "utf-8", "replace")
    held = ""
    for piece in pieces:
        if plain:
            piece, held = held + piece, "\r" * piece.endswith("\r")
            piece = piece[: len(piece) - len(held)].replace("\r\n", "\n")
        yield piece
    yield held


def _contains(pieces: Iterator[str], wanted: str) -> bool:
    window = ""
    for piece in pieces:
        window = window[-len(wanted) :] + piece
        if wanted in window:
            return True
    return False


def _matches(pieces: Iterator[str], pattern: str, flags: int, room: int) -> bytes:
    """Search the whole text at once, since a match can be of any length."""
    import re

    # Its own limit gives this process a MemoryError before the kernel kills anything.
    if os.uname().sysname == "Linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] < 0:
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    try:
        return b"%d" % bool(re.compile(pattern, flags).search("".join(pieces)))
    except MemoryError:
        return b"its text does not fit in the sandbox's memory"
    except re.error:
        return b"the sandbox's Python is too old for this regular expression"
