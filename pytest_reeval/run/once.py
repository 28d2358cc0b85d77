"""Work that a whole run does once, in whichever process needs it first."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar, cast

from pytest_reeval.common.errors import Code, ReevalError, internal_error

T = TypeVar("T")

WorkResult = dict[str, Any]
"""The result of some work as plain data: a "value", or an error's "code" and "message"."""


class Claims(Protocol):
    """The part of the coordinator that decides who does each piece of work."""

    async def claim(self, key: str) -> WorkResult | None:
        """Return the work's result, or None to the one caller who must now do the work."""

    async def publish(self, key: str, result: WorkResult | None) -> None:
        """Share the result. None leaves the work to whoever claims it next."""


class OnceRegistry:
    """The coordinator's table of the work that is done or under way."""

    def __init__(self) -> None:
        self._results: dict[str, asyncio.Future[WorkResult | None]] = {}

    async def claim(self, key: str) -> WorkResult | None:
        while key in self._results:
            if result := await asyncio.shield(self._results[key]):
                return result
        self._results[key] = asyncio.get_running_loop().create_future()
        return None

    async def publish(self, key: str, result: WorkResult | None) -> None:
        (self._results[key] if result else self._results.pop(key)).set_result(result)


class RunOnce:
    """Does a piece of work in this process, or waits for the process that has claimed it.

    The work goes on if a caller is cancelled, because others may be waiting for it.
    """

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._tasks: dict[str, asyncio.Task[WorkResult]] = {}

    async def __call__(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._obtain(key, work))
        return cast(T, unwrap(await asyncio.shield(self._tasks[key])))

    async def _obtain(self, key: str, work: Callable[[], Awaitable[object]]) -> WorkResult:
        if result := await self._claims.claim(key):
            return result
        result = await wrap(work())
        await self._claims.publish(key, result)
        return result


async def wrap(work: Awaitable[object]) -> WorkResult:
    """Await the work, and return its value or its error as plain data."""
    try:
        return {"value": await work}
    except Exception as error:
        return failure(error)


def failure(error: Exception) -> WorkResult:
    known = error if isinstance(error, ReevalError) else internal_error(error)
    return {"code": known.code.name, "message": known.message}


def unwrap(result: WorkResult) -> object:
    """Return the value of a result, or raise its error."""
    if "value" in result:
        return result["value"]
    raise ReevalError(Code[result["code"]], result["message"])
