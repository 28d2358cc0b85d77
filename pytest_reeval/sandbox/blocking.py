"""Blocking calls that make or remove something, and so must not be abandoned halfway."""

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
"""How many are made at once. They have threads of their own, so the loop's pool stays free."""

_pool = ThreadPoolExecutor(MAX_CALLS, "reeval-sandbox")


async def call(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await wait_out(_pool.submit(function, *args, **kwargs))


def in_daemon_thread(
    function: Callable[[], T], room: AbstractContextManager[object] | None = None
) -> Future[T]:
    """For a call that may hang, since Python waits for an executor's threads at exit."""
    future: Future[T] = Future()

    def work() -> None:
        with room or nullcontext():
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, name="reeval-call", daemon=True).start()
    return future


async def wait_out(future: Future[T]) -> T:
    """If cancelled, wait for a call that has begun, so that it can be undone."""
    result = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not future.cancel():
            with suppress(Exception):
                await asyncio.shield(result)
        raise
