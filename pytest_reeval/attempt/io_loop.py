"""The thread on which sandboxes, gateways and timeouts run.

It has a loop of its own, so that an eval that blocks pytest's loop stalls nobody's agent.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

__tracebackhide__ = True

T = TypeVar("T")

MAX_THREADS = 256
"""For blocking calls, which mostly wait on a container engine. They start as they are needed."""

OPEN_FILES = 10240
"""Each sandbox and each of its connections takes some, and macOS starts a process with 256."""

GRACE = 30.0

LONGEST_GAP = 1.0
"""Seconds. A loop that has not run for longer than this was not allowed to."""


class AwakeLoop(asyncio.SelectorEventLoop):
    """Its time stands still while the process is suspended, so that no timeout runs out then."""

    def __init__(self) -> None:
        self.seconds_suspended = 0.0
        self._read_at = time.monotonic()
        super().__init__()
        self._tick()

    def time(self) -> float:
        now = time.monotonic()
        gap, self._read_at = now - self._read_at, now
        if gap > LONGEST_GAP:
            self.seconds_suspended += gap
        return now - self.seconds_suspended

    def _tick(self) -> None:
        self.call_later(LONGEST_GAP / 4, self._tick)


class IoLoop:
    def __init__(self) -> None:
        _allow_open_files()
        self.loop = AwakeLoop()
        self._threads = ThreadPoolExecutor(MAX_THREADS, "reeval")
        self.loop.set_default_executor(self._threads)
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self.loop.run_forever, name="reeval", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Block until `work` is done. Ctrl-C cancels it."""
        with self.meanwhile(work) as future:
            return future.result()

    @contextmanager
    def meanwhile(self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            yield future
        finally:
            future.cancel()

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from another loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def in_background(self, work: Coroutine[Any, Any, object]) -> None:
        """From the engine's own thread, start something that only `finish_chores` waits for."""
        task = self.loop.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    async def finish_background_tasks(self) -> None:
        if self._background_tasks:
            await asyncio.wait(self._background_tasks, timeout=GRACE)

    def stop(self) -> None:
        self.run(self._wind_up())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.loop.close()

    async def _wind_up(self) -> None:
        await self.finish_background_tasks()
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in rest:
                task.cancel()
            await asyncio.wait(rest, timeout=GRACE)
        await self.loop.shutdown_asyncgens()


def _allow_open_files() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
