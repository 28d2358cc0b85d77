"""Tells the content of a git patch from its syntax."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterator

MAX_BINARY_BYTES = 64 * 2**20
"""The most that one binary hunk is inflated to."""

_FILE = re.compile(rb"\n(?=diff --git )")
_BINARY_HUNK = re.compile(rb"^(literal|delta) \d+\n((?:.+\n?)*+)", re.MULTILINE)
_SYNTAX = re.compile(
    rb"""(
        (?:\A|\n)
        (?: diff\ --git\ | ---\ (?:/dev/null)? | \+\+\+\ (?:/dev/null)? | [-+\ ] | @@\ [^@\n]*@@
          | (?:rename|copy)\ (?:from|to)\ | (?:index|old|new|deleted|similarity|\\)\ .* )?
    )""",
    re.VERBOSE,
)


def split_files(patch: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each file's text, and the binary hunks that follow it, if any."""
    starts = [0, *(match.end() for match in _FILE.finditer(patch))]
    for start, end in zip(starts, [*starts[1:], len(patch)], strict=True):
        text, mark, hunks = patch[start:end].partition(b"\nGIT binary patch\n")
        yield text, mark + hunks


def split_syntax(text: bytes) -> list[bytes]:
    """Names and lines of content at the even places, and what stands between at the odd ones."""
    return _SYNTAX.split(text)


def binary_contents(hunks: bytes) -> Iterator[bytes]:
    """The bytes that each hunk spells out. Raises `ValueError` if one cannot be read in full."""
    for kind, lines in _BINARY_HUNK.findall(hunks):
        # A line starts with its length, and only the last has padding, which zlib ignores.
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
    at = 0
    for _size in ("before", "after"):
        while delta[at : at + 1] >= b"\x80":
            at += 1
        at += 1
    while at < len(delta):
        opcode = delta[at]
        if opcode & 0x80:  # A copy from the old file, with one byte for each bit that is set.
            at += opcode.bit_count()
        else:
            yield delta[at + 1 : at + 1 + opcode]
            at += 1 + opcode
