"""Holds output of any length in a fixed amount of memory."""

from __future__ import annotations

MAX_OUTPUT_BYTES = 4 << 20
"""How many bytes are kept of a command's stdout, and how many of its stderr."""

GAP = b"\n[...]\n"


class ClippedOutput:
    """Keeps the start and the end of an output, with `GAP` in place of what it drops."""

    def __init__(self, limit: int = MAX_OUTPUT_BYTES) -> None:
        self.truncated = False
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = len(self._head) + len(self._tail) - self._limit
        if excess > 0:
            del self._tail[:excess]
            self.truncated = True

    def __bytes__(self) -> bytes:
        """Return what was kept. Clipping that again gives the same bytes and `truncated`."""
        return b"".join((self._head, GAP if self.truncated else b"", self._tail))
