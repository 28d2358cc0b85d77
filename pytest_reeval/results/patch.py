"""Reads a git patch, for the judge, the studio and the redactor alike.

A stored patch may be damaged or cut short, so `split_patch` accepts any bytes.
"""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

MAX_BINARY_BYTES = 64 * 2**20
"""A binary hunk is decompressed up to this size."""

# Every line of a file's content starts with "+", "-" or a space, so none can pass for a header.
_NEXT_FILE = re.compile(rb"\ndiff --git ")
_HEADER = re.compile(
    rb"diff --git (?P<both_names>[^\r\n]*)"
    rb"(?:\n(?:old mode .*\n.*\n)?similarity index .*\n.*\n(?:rename|copy) to (?P<new_name>.*))?"
)
_ESCAPE = re.compile(rb'\\(?:[0-3][0-7]{2}|[abtnvfr"\\])')
_BINARY_HUNK = re.compile(rb"^(literal|delta) \d+\n((?:.+\n?)*+)", re.MULTILINE)
_SYNTAX = re.compile(
    rb"""(
        (?:\A|\n)
        (?: diff\ --git\ | ---\ (?:/dev/null)? | \+\+\+\ (?:/dev/null)? | [-+\ ] | @@\ [^@\n]*@@
          | (?:rename|copy)\ (?:from|to)\ | (?:index|old|new|deleted|similarity|\\)\ .* )?
    )""",
    re.VERBOSE,
)


class FilePatch(NamedTuple):
    """The part of a patch that changes one file."""

    path: str
    """The file's path after the change. It is empty for text before the first file's header."""

    raw: bytes


def split_patch(patch: bytes) -> Iterator[FilePatch]:
    """Yield each file's part of a patch. Joined together, the parts are the patch again.

    A path comes twice if its type changed, as from a file to a symbolic link.
    """
    starts = [header.start() + 1 for header in _NEXT_FILE.finditer(patch)]
    for start, end in pairwise([0, *starts, len(patch)]):
        header = _HEADER.match(patch, start, end)
        yield FilePatch(_path_in(header) if header else "", patch[start:end])


def _path_in(header: re.Match[bytes]) -> str:
    if new_name := header["new_name"]:
        return _unquote(new_name)
    # A name may contain spaces, but the two names of a file that did not move are equally long.
    names = header["both_names"]
    return _unquote(names[: len(names) // 2]).removeprefix("a/")


def _unquote(name: bytes) -> str:
    """Undo the C-style quoting that git applies to a name with unusual characters."""
    if name.startswith(b'"'):
        name = _ESCAPE.sub(lambda e: e[0].decode("unicode_escape").encode("latin-1"), name[1:-1])
    return name.decode(errors="surrogateescape")


def split_syntax(text: bytes) -> list[bytes]:
    """Split a patch's text into names and lines of content, which are at the even indexes, and
    git's own syntax, which is at the odd ones."""
    return _SYNTAX.split(text)


def binary_contents(hunks: bytes) -> Iterator[bytes]:
    """Yield the bytes that each binary hunk contains. Raise `ValueError` if one is cut short,
    damaged or too large."""
    for kind, lines in _BINARY_HUNK.findall(hunks):
        # A line starts with its length. Only the last line has padding, which zlib ignores.
        deflated = b"".join(base64.b85decode(line[1:]) for line in lines.splitlines())
        inflater = zlib.decompressobj()
        try:
            content = inflater.decompress(deflated, MAX_BINARY_BYTES)
        except zlib.error as error:
            raise ValueError(error) from error
        if not inflater.eof:
            raise ValueError("the hunk is cut short or too large")
        yield content if kind == b"literal" else b"".join(_insertions(content))


def _insertions(delta: bytes) -> Iterator[bytes]:
    """Yield the new bytes in one of git's binary deltas, skipping what it copies."""
    at = 0
    for _size in ("before", "after"):
        while delta[at : at + 1] >= b"\x80":
            at += 1
        at += 1
    while at < len(delta):
        opcode = delta[at]
        if opcode & 0x80:  # A copy from the old file has one byte for each bit that is set.
            at += opcode.bit_count()
        else:
            yield delta[at + 1 : at + 1 + opcode]
            at += 1 + opcode
