"""Noticing that an engine has gone silent, so that nothing waits for it, and that it is back."""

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
from pytest_reeval.sandbox.blocking import MAX_CALLS, in_daemon_thread, wait_out
from pytest_reeval.sandbox.docker.engine import ping

if TYPE_CHECKING:
    from docker import APIClient

P = ParamSpec("P")
T = TypeVar("T")

PULSE = 1.0
"""Seconds between pings, and how long an answer may take before the engine counts as silent."""

LOST_AFTER = 30.0
LOST_AFTER_IN_A_HURRY = 3.0
LONGEST_PAUSE = 60.0

hurry = threading.Event()
"""Set once the user has interrupted the run, and is waiting for it to end."""


class EngineHealth:
    """Pings an engine from a thread, for as long as it is in use or does not answer."""

    client: APIClient

    def __init__(self, connect: Callable[[], APIClient], name: str) -> None:
        self.silence = f"{name} has stopped answering"
        self._connect = connect
        self._first_ping: Future[None] = Future()
        self._first_ping.set_running_or_notify_cancel()
        self._trouble: ReevalError | None = None
        self._unanswered_since: float | None = None
        self._is_lost = False
        self._watches: set[asyncio.Future[None]] = set()
        self._is_pinging = False
        self._lock = threading.Lock()
        self._room = threading.Semaphore(MAX_CALLS)

    @property
    def is_silent(self) -> bool:
        return self._unanswered_for() > PULSE and not self._is_lost

    async def reach(self) -> APIClient:
        """Raises ENGINE_UNAVAILABLE if the last ping failed."""
        if not self._first_ping.done():
            await self.unless_lost(asyncio.wrap_future(self._first_ping))
        if trouble := self._trouble:
            raise ReevalError(trouble.code, trouble.message)
        return self.client

    def watch(self) -> asyncio.Future[None]:
        """A future that is done when the engine is lost. Cancel it after use."""
        lost = asyncio.get_running_loop().create_future()
        self._watches.add(lost)
        lost.add_done_callback(self._watches.discard)
        self._start_pinging()
        if self._is_lost:
            lost.set_result(None)
        return lost

    async def unless_lost(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.watch()]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise ReevalError(Code.ENGINE_UNAVAILABLE, self.silence)
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            raise
        finally:
            for future in either:
                future.cancel()

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """As `blocking.call`, but a call that a lost engine holds is abandoned."""
        if self._is_lost:
            raise ReevalError(Code.ENGINE_UNAVAILABLE, self.silence)

        async def call() -> T:
            work = functools.partial(function, *args, **kwargs)
            return await wait_out(in_daemon_thread(work, self._room))

        return await self.unless_lost(call())

    def _start_pinging(self) -> None:
        with self._lock:
            if not self._is_pinging:
                self._is_pinging = True
                threading.Thread(target=self._keep_pinging, name="reeval-ping", daemon=True).start()

    def _keep_pinging(self) -> None:
        while True:
            self._ping()
            # Ever more seldom, since a server may ban an address that keeps failing to log in.
            time.sleep(min(PULSE + self._unanswered_for() / 10, LONGEST_PAUSE))
            with self._lock:
                if not self._watches and not self._trouble:
                    self._is_pinging = False
                    return

    def _ping(self) -> None:
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            answer = in_daemon_thread(self._ask)
            while wait([answer], PULSE).not_done:
                self._give_up_if_overdue()
            answer.result()
        except ReevalError as error:
            self._trouble = error
        except Exception as error:
            reason = self.silence if isinstance(error, OSError) else f"{self.silence} ({error!r})"
            self._trouble = ReevalError(Code.ENGINE_UNAVAILABLE, f"{reason}. Restart it.")
        else:
            self._is_lost, self._trouble, self._unanswered_since = False, None, None
        if not self._first_ping.done():
            self._first_ping.set_result(None)
        self._give_up_if_overdue()

    def _ask(self) -> None:
        self.client = self._connect()
        ping(self.client).raise_for_status()

    def _give_up_if_overdue(self) -> None:
        patience = LOST_AFTER_IN_A_HURRY if hurry.is_set() else LOST_AFTER
        if self._is_lost or self._unanswered_for() < patience:
            return
        self._is_lost = True
        # The abandoned calls may never give their room back.
        self._room = threading.Semaphore(MAX_CALLS)
        for lost in self._watches.copy():
            with suppress(RuntimeError):  # Its loop is closed.
                lost.get_loop().call_soon_threadsafe(_resolve, lost)

    def _unanswered_for(self) -> float:
        since = self._unanswered_since
        return time.monotonic() - since if since else 0


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
