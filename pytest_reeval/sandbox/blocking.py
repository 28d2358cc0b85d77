"""Makes blocking calls that create or remove something, and so must not be abandoned halfway."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MAX_CALLS = 16
"""How many calls run at once. They have their own threads, so the loop's pool stays free."""

_pool = ThreadPoolExecutor(MAX_CALLS, "reeval-sandbox")


async def call(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await wait_despite_cancel(_pool.submit(function, *args, **kwargs))


def in_daemon_thread(
    function: Callable[[], T], limit: AbstractContextManager[object] | None = None
) -> Future[T]:
    """Start a call that may hang. Python would wait at exit for an executor's thread."""
    future: Future[T] = Future()

    def work() -> None:
        with limit or nullcontext():
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, name="reeval-call", daemon=True).start()
    return future


async def wait_despite_cancel(future: Future[T]) -> T:
    """Await a call. If cancelled after it has begun, wait for its end so that it can be undone."""
    result = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not future.cancel():
            with suppress(Exception):
                await asyncio.shield(result)
        raise
