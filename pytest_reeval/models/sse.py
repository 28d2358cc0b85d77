"""Parse server-sent events as their bytes arrive."""

from __future__ import annotations

from collections.abc import Iterator


class EventParser:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._after_return = False

    @property
    def pending(self) -> int:
        """How many bytes of an unfinished event are being held."""
        return len(self._line) + len(self._data)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Yield the data of each event that this chunk completes."""
        if not chunk:
            return
        rest = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r")
        for piece in rest.splitlines(keepends=True):
            self._line += piece
            if not piece.endswith((b"\n", b"\r")):
                break
            line = self._line.rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data += line[5:].removeprefix(b" ") + b"\n"
            elif not line and self._data:
                yield bytes(self._data[:-1])
                self._data.clear()
