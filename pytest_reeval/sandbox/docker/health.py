"""Notices when an engine stops answering, so that nothing waits for it, and when it is back."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.blocking import MAX_CALLS, in_daemon_thread, wait_despite_cancel
from pytest_reeval.sandbox.docker.engine import ping

if TYPE_CHECKING:
    from docker import APIClient

P = ParamSpec("P")
T = TypeVar("T")

PING_INTERVAL_SECONDS = 1.0
"""The time between pings. An engine that takes longer than this to answer counts as silent."""

LOST_AFTER_SECONDS = 30.0
"""An engine that has not answered for this long is lost, and its calls are abandoned."""

LOST_AFTER_INTERRUPT_SECONDS = 3.0
MAX_PING_INTERVAL_SECONDS = 60.0

interrupted = threading.Event()
"""Set once the user has interrupted the run, and is waiting for it to end."""


class EngineHealth:
    """Pings an engine from a thread, for as long as the engine is in use or does not answer."""

    client: APIClient

    def __init__(self, connect: Callable[[], APIClient], name: str) -> None:
        self.lost_message = f"{name} has stopped answering"
        self._connect = connect
        self._first_ping: Future[None] = Future()
        self._first_ping.set_running_or_notify_cancel()
        self._ping_error: ReevalError | None = None
        self._unanswered_since: float | None = None
        self._is_lost = False
        self._watches: set[asyncio.Future[None]] = set()
        self._is_pinging = False
        self._lock = threading.Lock()
        self._call_limit = threading.Semaphore(MAX_CALLS)

    @property
    def is_silent(self) -> bool:
        return self._unanswered_for() > PING_INTERVAL_SECONDS and not self._is_lost

    async def reach(self) -> APIClient:
        """Return the engine's client, or raise ENGINE_UNAVAILABLE if the last ping failed."""
        if not self._first_ping.done():
            await self.unless_lost(asyncio.wrap_future(self._first_ping))
        if error := self._ping_error:
            raise ReevalError(error.code, error.message)
        return self.client

    def watch(self) -> asyncio.Future[None]:
        """Return a future that finishes when the engine is lost. Cancel it after use."""
        lost = asyncio.get_running_loop().create_future()
        self._watches.add(lost)
        lost.add_done_callback(self._watches.discard)
        self._start_pinging()
        if self._is_lost:
            lost.set_result(None)
        return lost

    async def unless_lost(self, work: Awaitable[T]) -> T:
        """Await `work`, but cancel it and raise ENGINE_UNAVAILABLE if the engine is lost first."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.watch()]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise ReevalError(Code.ENGINE_UNAVAILABLE, self.lost_message)
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            raise
        finally:
            for future in either:
                future.cancel()

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a blocking call in a thread, and abandon it if the engine is lost."""
        if self._is_lost:
            raise ReevalError(Code.ENGINE_UNAVAILABLE, self.lost_message)

        async def call() -> T:
            work = functools.partial(function, *args, **kwargs)
            return await wait_despite_cancel(in_daemon_thread(work, self._call_limit))

        return await self.unless_lost(call())

    def _start_pinging(self) -> None:
        with self._lock:
            if not self._is_pinging:
                self._is_pinging = True
                threading.Thread(target=self._keep_pinging, name="reeval-ping", daemon=True).start()

    def _keep_pinging(self) -> None:
        while True:
            self._ping()
            # Pings slow down, since a server may ban an address that keeps failing to log in.
            time.sleep(
                min(PING_INTERVAL_SECONDS + self._unanswered_for() / 10, MAX_PING_INTERVAL_SECONDS)
            )
            with self._lock:
                if not self._watches and not self._ping_error:
                    self._is_pinging = False
                    return

    def _ping(self) -> None:
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            answer = in_daemon_thread(self._ask)
            while wait([answer], PING_INTERVAL_SECONDS).not_done:
                self._give_up_if_overdue()
            answer.result()
        except ReevalError as error:
            self._ping_error = error
        except Exception as error:
            reason = (
                self.lost_message
                if isinstance(error, OSError)
                else f"{self.lost_message} ({error!r})"
            )
            self._ping_error = ReevalError(Code.ENGINE_UNAVAILABLE, f"{reason}. Restart it.")
        else:
            self._is_lost, self._ping_error, self._unanswered_since = False, None, None
        if not self._first_ping.done():
            self._first_ping.set_result(None)
        self._give_up_if_overdue()

    def _ask(self) -> None:
        self.client = self._connect()
        ping(self.client).raise_for_status()

    def _give_up_if_overdue(self) -> None:
        limit = LOST_AFTER_INTERRUPT_SECONDS if interrupted.is_set() else LOST_AFTER_SECONDS
        if self._is_lost or self._unanswered_for() < limit:
            return
        self._is_lost = True
        # The abandoned calls may never release the old semaphore.
        self._call_limit = threading.Semaphore(MAX_CALLS)
        for lost in self._watches.copy():
            with suppress(RuntimeError):  # The future's loop has closed.
                lost.get_loop().call_soon_threadsafe(_resolve, lost)

    def _unanswered_for(self) -> float:
        since = self._unanswered_since
        return time.monotonic() - since if since else 0


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
