"""The time that counts against an eval's timeout."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TICK_SECONDS = 0.2


class Clock:
    """A clock that stands still while the attempt waits for something that it did not cause."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._used = 0.0
        self._pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def restart(self) -> None:
        self._used = 0.0

    def use(self, seconds: float) -> None:
        self._used += seconds

    def pause(self) -> None:
        self._pauses += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self._pauses -= 1

    async def run_out(self, is_held_up: Callable[[], bool], lost: Callable[[], float]) -> None:
        """Return when the time is used up.

        The clock stands still while `is_held_up` is true. `lost` returns the seconds so far that
        turned out afterwards not to count, such as the waits for a busy provider.
        """
        now = asyncio.get_running_loop().time
        while self._used < self.limit:
            before = now() - lost()
            await asyncio.sleep(min(TICK_SECONDS, self.limit))
            if not self._pauses and not is_held_up():
                self._used += now() - lost() - before
