"""The time that counts against an eval's timeout."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """It stands still while the attempt waits for something that is not its own doing."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._pauses = 0
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._used, self._read_at = 0.0, time.monotonic()

    def pause(self) -> None:
        self._read(pauses=1)

    def resume(self) -> None:
        self._read(pauses=-1)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    async def run_out(self) -> None:
        while (left := self._read()) > 0:
            await asyncio.sleep(max(left, 0.01))

    def _read(self, pauses: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            if not self._pauses:
                self._used += now - self._read_at
            self._read_at = now
            self._pauses += pauses
            return self.limit - self._used
