"""How an eval's calls reach the engine, and what is remembered of those that go wrong."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from types import FrameType
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from pytest_reeval.attempt.clock import Clock
from pytest_reeval.attempt.evidence import Evidence
from pytest_reeval.attempt.io_loop import GRACE, IoLoop
from pytest_reeval.common.errors import Code, Exit, ReevalError, internal_error
from pytest_reeval.spec.values import show_seconds

__tracebackhide__ = True

T = TypeVar("T")
P = ParamSpec("P")


class TimedOut(Exception):
    pass


class _Unstarted(NamedTuple):
    coroutine: Coroutine[Any, Any, Any]
    frame: FrameType
    description: str


class Calls:
    def __init__(self, io_loop: IoLoop, timeout: float) -> None:
        self.io_loop = io_loop
        self.clock = Clock(timeout)

        self.fault: ReevalError | None = None
        """The first infra error. It stands even if the eval catches it."""

        self.timeout: TimedOut | None = None
        self.made = 0

        self.before_call: Callable[[str], None] | None = None
        """It is given the name of each call, in the code that makes it."""

        self._unstarted: dict[int, _Unstarted] = {}
        self._running: dict[asyncio.Task[Any], str] = {}
        self._cancelled: set[asyncio.Task[Any]] = set()

    @property
    def running(self) -> list[str]:
        return [name for task, name in list(self._running.items()) if task not in self._cancelled]

    def make(self, name: str, work: Callable[[], Awaitable[T]]) -> Coroutine[Any, Any, T]:
        """A call that is known to have been made, whether or not it is ever awaited."""

        async def call() -> T:
            self._unstarted.pop(number, None)
            result = await self.call(name, work)
            if isinstance(result, Evidence):
                result.present()
            return result

        if self.before_call:
            self.before_call(name)
        self.made = number = self.made + 1
        coroutine, caller = call(), sys._getframe(2)
        where = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        self._unstarted[number] = _Unstarted(coroutine, caller, f"{name}() at {where}")
        return coroutine

    async def call(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await self.io_loop.call(self._guard(name, work))

    def never_awaited(self, frame: FrameType | None = None, after: int = 0) -> ReevalError | None:
        """The mistake of leaving calls unawaited: any, or the ones `frame` made `after` a count."""
        numbers = [
            number
            for number, call in self._unstarted.items()
            if number > after and frame in (None, call.frame)
        ]
        left = [self._unstarted.pop(number) for number in numbers]
        for call in left:
            call.coroutine.close()
        if not left:
            return None
        message = f"{left[0].description} was never awaited. Put await before it."
        return ReevalError(Code.NOT_AWAITED, message)

    def expire(self) -> None:
        limit = show_seconds(self.clock.limit)
        message = f"the eval timed out after {limit}. Raise timeout, or make the task smaller."
        self.timeout = self.timeout or TimedOut(message)
        for task in self._running:
            self._cancel(task)

    async def cancel_all(self) -> None:
        for task in self._running:
            self._cancel(task)
        if self._running:
            await asyncio.wait(self._running, timeout=GRACE)

    def note(self, error: ReevalError) -> ReevalError:
        if error.code.exit is Exit.INFRA or error.code is Code.BUDGET_SPENT:
            self.fault = self.fault or error
        return error

    async def _guard(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        if self.timeout:
            raise self.timeout
        task = asyncio.create_task(self._classify(work))
        self._running[task] = name
        task.add_done_callback(self._forget)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._cancel(task)
            if self.timeout:
                raise self.timeout from None
            raise

    async def _classify(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        except ReevalError as error:
            if error.code in (Code.INVALID_OPTION, Code.UNKNOWN_OPTION):
                raise ReevalError(Code.MISUSE, error.message) from None
            raise self.note(error) from None
        except AssertionError as failure:
            raise failure.with_traceback(None) from None
        except Exception as error:
            raise self.note(internal_error(error)) from None

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        # A second cancellation would cut short its killing of what it started.
        if task not in self._cancelled and not task.done():
            self._cancelled.add(task)
            task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        self._cancelled.discard(task)
        if not task.cancelled():
            task.exception()


class Caller(Protocol):
    @property
    def _calls(self) -> Calls: ...


C = TypeVar("C", bound=Caller)


def on_io_loop(
    method: Callable[Concatenate[C, P], Awaitable[T]],
) -> Callable[Concatenate[C, P], Coroutine[Any, Any, T]]:
    """Make an async method run on the engine, from whichever loop awaits it."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(self: C, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        check_arguments(method.__name__, signature, (self, *args), kwargs)
        return self._calls.make(method.__name__, lambda: method(self, *args, **kwargs))

    return call


def check_arguments(
    name: str, signature: inspect.Signature, args: tuple[object, ...], kwargs: dict[str, Any]
) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[1:]) or "nothing"
        raise ReevalError(Code.MISUSE, f"{name}(): {error}. It takes: {takes}.") from None
