"""Finds any of thousands of byte strings in one pass."""

from __future__ import annotations

import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, count, islice

Span = tuple[int, int]

_WORD_BYTES = 4
_HEAD_BYTES = 2 * _WORD_BYTES

_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_IS_ALPHANUMERIC = bytes(byte in _ALPHANUMERIC for byte in range(256))
_OTHER = bytes(range(256)).translate(None, _ALPHANUMERIC)

# These separators are spelled with letters and digits: escapes and colour codes.
_ESCAPE = re.compile(rb"\\(?:[nrt]|x00|u00[01][0-9a-f])|%(?:0[AD]|2[0BF])|\x1b\[[0-9;]{0,20}[mK]")
# xxd, od and hexdump print this between one row's bytes and the next row's.
_DUMP_MARGIN = re.compile(rb"(?:  (?:.{16}|\|.{16}\|))?\n000[0-9a-f]{3,5}:? ")
_REST_OF_DUMP_ROW = re.compile(rb"[0-9a-f ]{0,48}  [ -~]{1,18}$", re.MULTILINE)


class Search:
    """Finds needles exactly as they are written, ignoring case."""

    def __init__(self, needles: Iterable[bytes]) -> None:
        self._short: list[bytes] = []
        self._by_head: dict[bytes, list[bytes]] = defaultdict(list)
        for needle in {needle.lower() for needle in needles}:
            if len(needle) < _HEAD_BYTES:
                self._short.append(needle)
            else:
                self._by_head[needle[:_HEAD_BYTES]].append(needle)
        # Wherever a needle lies in the text, one of its first four words starts at a multiple of
        # four bytes. Looking up only those aligned words runs in C, and is three times as fast as a
        # regular expression for one secret.
        starts = (head[n : n + _WORD_BYTES] for head in self._by_head for n in range(_WORD_BYTES))
        self._words = frozenset(_words(b"".join(starts)))

    def find(self, data: bytes) -> list[Span]:
        data = data.lower()
        spans = merge(self._find_long(data))
        for needle in self._short:
            if needle in data:
                spans += (match.span() for match in re.finditer(re.escape(needle), data))
        return merge(sorted(spans))

    def _find_long(self, data: bytes) -> Iterator[Span]:
        could_start_a_needle = map(self._words.__contains__, _words(data))
        for word_at in compress(count(0, _WORD_BYTES), could_start_a_needle):
            for start in range(max(0, word_at - _WORD_BYTES + 1), word_at + 1):
                for needle in self._by_head.get(data[start : start + _HEAD_BYTES], ()):
                    if data.startswith(needle, start):
                        yield start, start + len(needle)


class LooseSearch(Search):
    """Finds needles made by `squeeze`, whatever separates their letters and digits in the text."""

    def find(self, data: bytes) -> list[Span]:
        blanked = _blank_separators(data)
        spans = super().find(blanked.translate(None, _OTHER))
        if not spans:
            return []
        offsets = compress(count(), blanked.translate(_IS_ALPHANUMERIC))
        is_dump = _is_dump(data)
        found, passed = [], 0
        for start, end in spans:
            first = next(islice(offsets, start - passed, None))
            last = next(islice(offsets, end - start - 2, None))
            # A dump's last row spells the end of the value once more, as text.
            rest = _REST_OF_DUMP_ROW.match(data, last + 1) if is_dump else None
            found.append((first, rest.end() if rest else last + 1))
            passed = end
        return found


def squeeze(data: bytes) -> bytes:
    """Return only the letters and digits."""
    return _blank_separators(data).translate(None, _OTHER)


def merge(ordered: Iterable[Span]) -> list[Span]:
    """Join the spans that overlap."""
    merged: list[Span] = []
    for start, end in ordered:
        if not merged or start >= merged[-1][1]:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = merged[-1][0], end
    return merged


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) - len(data) % _WORD_BYTES].cast("I")


def _is_dump(data: bytes) -> bool:
    return b"\n000" in data


def _blank_separators(data: bytes) -> bytes:
    if _is_dump(data):
        data = _DUMP_MARGIN.sub(_blank, data)
    return _ESCAPE.sub(_blank, data)


def _blank(match: re.Match[bytes]) -> bytes:
    return b" " * len(match[0])
