"""Blocking calls that make or remove something, and so must not be abandoned halfway."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MAX_CALLS = 16
"""How many are made at once. They have threads of their own, so the loop's pool stays free."""

_pool = ThreadPoolExecutor(MAX_CALLS, "reeval-sandbox")


async def call(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call in a thread. If cancelled, wait out a call that has begun, so that it can be undone."""
    future = _pool.submit(function, *args, **kwargs)
    result = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not future.cancel():
            with suppress(Exception):
                await asyncio.shield(result)
        raise
