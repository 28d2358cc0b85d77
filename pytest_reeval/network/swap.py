"""Replacing byte strings in a stream, wherever its chunks happen to be cut."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from urllib.parse import quote, quote_plus


class Swapper:
    """Replaces the leftmost, longest match. It holds back only what may be the start of one."""

    def __init__(self, swaps: Mapping[bytes, bytes]) -> None:
        self._swaps = {old: new for old, new in swaps.items() if old}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        """Swap in something complete, such as a header. The stream is not affected."""
        if not self._occurs_in(data):
            return data
        return self._pattern.sub(lambda match: self._swaps[match[0]], data)

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        parts = []
        done = 0
        undecided = self._undecided(data, 0)
        for match in self._pattern.finditer(data) if self._occurs_in(data) else ():
            if match.start() >= undecided:
                break
            parts += [data[done : match.start()], self._swaps[match[0]]]
            done = match.end()
            if done > undecided:
                undecided = self._undecided(data, done)
        self._held = data[undecided:]
        return b"".join([*parts, data[done:undecided]])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)

    def _occurs_in(self, data: bytes) -> bool:
        # Many times faster than the pattern on data without a match, which is nearly all data.
        return any(old in data for old in self._swaps)

    def _undecided(self, data: bytes, start: int) -> int:
        """Where the longest ending starts that more bytes could turn into a match."""
        earliest = len(data)
        for old in self._swaps:
            at = data.find(old[0], max(start, len(data) - len(old) + 1), earliest)
            while at >= 0 and not old.startswith(data[at:]):
                at = data.find(old[0], at + 1, earliest)
            if at >= 0:
                earliest = at
        return earliest


def masks(value: str, placeholder: str) -> dict[bytes, bytes]:
    """Swaps that hide a value as servers echo it: as it is, in JSON and in a URL."""
    raw = value.encode(errors="surrogateescape")
    escaped = json.dumps(value)[1:-1]
    forms = (escaped, escaped.replace("/", r"\/"), quote(raw), quote(raw, ""), quote_plus(raw))
    return dict.fromkeys([raw, *map(str.encode, forms)], placeholder.encode())
