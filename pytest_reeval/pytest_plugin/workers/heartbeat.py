"""The connection to another machine, which may fall silent without ever closing.

This is the only module that uses execnet's private state.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

BEAT = "beat"
BEAT_INTERVAL = 5.0

PATIENCE = 24
"""How many beats may be missed. Counted, not timed, as this machine may have been asleep."""

_PIECE = 1 << 18


class Heartbeat:
    def __init__(self, channel: Any, on_silence: Callable[[], None]) -> None:
        self._missed = 0
        self._closed = threading.Event()
        self._writing = threading.Lock()
        io = channel.gateway._io
        self._read_raw, self._write_raw = io.read, io.write
        io.read, io.write = self._read, self._write
        # Two threads, since a beat blocks once nothing takes it.
        for job, argument in ((self._beat, channel), (self._listen, on_silence)):
            threading.Thread(target=job, args=[argument], name="reeval-line", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _beat(self, channel: Any) -> None:
        with suppress(OSError):
            channel.send(BEAT)
            while not self._closed.wait(BEAT_INTERVAL):
                channel.send(BEAT)

    def _listen(self, on_silence: Callable[[], None]) -> None:
        while not self._closed.wait(BEAT_INTERVAL):
            self._missed += 1
            if self._missed > PATIENCE:
                self.close()
                on_silence()

    def _read(self, size: int) -> bytes:
        """In pieces, so that a large artifact on a slow network is no silence."""
        pieces = []
        for start in range(0, size, _PIECE):
            pieces.append(self._read_raw(min(_PIECE, size - start)))
            self._missed = 0
        return b"".join(pieces)

    def _write(self, data: bytes) -> None:
        """execnet lets the messages of two threads mingle on a socket."""
        with self._writing:
            self._write_raw(data)


def cut(gateway: Any) -> None:
    """End a connection from this side, so that all who wait on it find it closed."""
    io = gateway._io
    if hasattr(io, "sock"):
        io.close_read()
        io.close_write()
    elif hasattr(io, "popen"):
        io.kill()
