"""Replace byte strings in a stream, even where they are split across chunks."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from urllib.parse import quote, quote_plus


class Swapper:
    """Replaces the leftmost, longest match, and holds back only what may be the start of one."""

    def __init__(self, swaps: Mapping[bytes, bytes]) -> None:
        self._swaps = {old: new for old, new in swaps.items() if old}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        """Replace within something complete, such as a header, without affecting the stream."""
        if not self._occurs_in(data):
            return data
        return self._pattern.sub(lambda match: self._swaps[match[0]], data)

    def feed(self, chunk: bytes) -> bytes:
        """Take the next chunk of the stream, and return the bytes that can be passed on."""
        data = self._held + chunk
        parts = []
        done = 0
        undecided = self._partial_match_start(data, 0)
        for match in self._pattern.finditer(data) if self._occurs_in(data) else ():
            if match.start() >= undecided:
                break
            parts += [data[done : match.start()], self._swaps[match[0]]]
            done = match.end()
            if done > undecided:
                undecided = self._partial_match_start(data, done)
        self._held = data[undecided:]
        return b"".join([*parts, data[done:undecided]])

    def flush(self) -> bytes:
        """Return the bytes that were held back, at the end of the stream."""
        held, self._held = self._held, b""
        return self.whole(held)

    def _occurs_in(self, data: bytes) -> bool:
        # Nearly all data has no match. With three secrets, this check lets a download run four
        # times as fast as the pattern alone does.
        return any(old in data for old in self._swaps)

    def _partial_match_start(self, data: bytes, start: int) -> int:
        """Return the start of the longest ending that more bytes could turn into a match."""
        earliest = len(data)
        for old in self._swaps:
            at = data.find(old[0], max(start, len(data) - len(old) + 1), earliest)
            while at >= 0 and not old.startswith(data[at:]):
                at = data.find(old[0], at + 1, earliest)
            if at >= 0:
                earliest = at
        return earliest


def masks(value: str, placeholder: str) -> dict[bytes, bytes]:
    """Return replacements that hide a value as servers echo it: as it is, in JSON and in a URL."""
    raw = value.encode(errors="surrogateescape")
    escaped = json.dumps(value)[1:-1]
    forms = (escaped, escaped.replace("/", r"\/"), quote(raw), quote(raw, ""), quote_plus(raw))
    return dict.fromkeys([raw, *map(str.encode, forms)], placeholder.encode())
