"""The I/O loop: the thread on which sandboxes, egress proxies and timeouts run.

It has an event loop of its own, so that an eval that blocks pytest's loop stalls no agent.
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
"""The threads for blocking calls, which mostly wait for an engine. Each starts when needed."""

WANTED_OPEN_FILES = 10240
"""Each sandbox and connection keeps files open, and macOS allows a new process only 256."""

GRACE_SECONDS = 30.0
"""How many seconds work is given to clean up after itself, once it has been told to stop."""

MAX_GAP_SECONDS = 1.0
"""If the loop has not run for longer than this, the process is taken to have been suspended."""


class SuspendAwareLoop(asyncio.SelectorEventLoop):
    """A loop whose time stands still while the process is suspended, so no timeout runs out."""

    def __init__(self) -> None:
        self.seconds_suspended = 0.0
        self._read_at = time.monotonic()
        super().__init__()
        self._tick()

    def time(self) -> float:
        now = time.monotonic()
        gap, self._read_at = now - self._read_at, now
        if gap > MAX_GAP_SECONDS:
            self.seconds_suspended += gap
        return now - self.seconds_suspended

    def _tick(self) -> None:
        self.call_later(MAX_GAP_SECONDS / 4, self._tick)


class IoLoop:
    """Starts the thread, and runs coroutines on it for other threads."""

    def __init__(self) -> None:
        _allow_open_files()
        self.loop = SuspendAwareLoop()
        self._threads = ThreadPoolExecutor(MAX_THREADS, "reeval")
        self.loop.set_default_executor(self._threads)
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self.loop.run_forever, name="reeval", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Block until `work` is done, and return its result. Ctrl-C cancels it."""
        with self.running(work) as future:
            return future.result()

    @contextmanager
    def running(self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        """Run `work` during a `with` block, and cancel it if it has not ended by the end."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            yield future
        finally:
            future.cancel()

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from another event loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def start_background_task(self, work: Coroutine[Any, Any, object]) -> None:
        """Start a task that only `finish_background_tasks` waits for. Call this on the I/O loop."""
        task = self.loop.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    async def finish_background_tasks(self) -> None:
        if self._background_tasks:
            await asyncio.wait(self._background_tasks, timeout=GRACE_SECONDS)

    def stop(self) -> None:
        self.run(self._cancel_tasks())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.loop.close()

    async def _cancel_tasks(self) -> None:
        await self.finish_background_tasks()
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in rest:
                task.cancel()
            await asyncio.wait(rest, timeout=GRACE_SECONDS)
        await self.loop.shutdown_asyncgens()


def _allow_open_files() -> None:
    """Raise the process's limit on open files, as far as it is allowed to."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(WANTED_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
