"""Recording each assert of an eval as a check."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from pytest_reeval.attempt.calls import Calls
from pytest_reeval.attempt.evidence import Evidence, Verdict, exhibits
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Trace
from pytest_reeval.common.text import one_line

__tracebackhide__ = True

MAX_CHECKS = 100_000
MAX_EXHIBITS = 5
MAX_LABEL = 200

current: ContextVar[Callable[[], Checks | None]] = ContextVar("checks", default=lambda: None)
"""Set for an eval's body and for the tasks that it starts. Elsewhere an assert is only that.

The reference is weak, since asyncio keeps cancelled timers and their contexts for a long while.
"""

_soft: ContextVar[bool] = ContextVar("soft", default=False)

Operand = tuple[str, str | None, bool]
"""What an assert tests the truth of: a variable, its attribute, and whether that is called."""


class FailedElsewhere(AssertionError):
    """A check that is not written in Python, so that its message says more than a traceback."""


@dataclass(frozen=True)
class Checked:
    label: str
    soft: bool
    failure: AssertionError | None = None
    by_judge: bool = False
    task: asyncio.Task[Any] | None = None

    @property
    def went_unnoticed(self) -> bool:
        """Whether its failure ended a task, and nothing has asked that task for its result."""
        return getattr(self.task, "_log_traceback", False)

    @property
    def message(self) -> str | None:
        if self.failure is None:
            return None
        notes = getattr(self.failure, "__notes__", ())
        text = "\n".join([str(self.failure), *notes]).strip()
        return text if text.startswith(self.label) else f"{self.label}\n{text}".strip()


class Checks:
    def __init__(self, calls: Calls, trace: Trace) -> None:
        self.calls = calls
        self.made: list[Checked] = []
        self._trace = trace

    @contextmanager
    def softly(self) -> Iterator[None]:
        token = _soft.set(True)
        try:
            yield
        finally:
            _soft.reset(token)

    def add(
        self,
        label: str,
        failure: AssertionError | None,
        evidence: Sequence[Evidence],
        *,
        soft: bool,
    ) -> None:
        if len(self.made) >= MAX_CHECKS:
            message = f"one attempt made over {MAX_CHECKS:,} checks. Assert on all(...) instead."
            raise ReevalError(Code.MISUSE, message)
        task = None
        if failure:
            _exhibit(evidence, failure)
            with suppress(RuntimeError):
                task = asyncio.current_task()
        by_judge = any(isinstance(each, Verdict) for each in evidence)
        self.made.append(Checked(label, soft, failure, by_judge, task))
        self._trace("check", f"{'FAILED' if failure else 'passed'}: {label}")

    def failed(self, raised: BaseException | None) -> list[Checked]:
        """Those that fail the eval: the soft ones, and any that `raised` came from."""
        escaped = set(map(id, _causes(raised)))
        return [c for c in self.made if c.failure and (c.soft or id(c.failure) in escaped)]


def _exhibit(evidence: Sequence[Evidence], failure: AssertionError) -> None:
    for each in list({id(each): each for each in evidence}.values())[-MAX_EXHIBITS:]:
        failure.add_note(f"\n{each.explain()}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    if error is not None:
        yield error
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
        for each in inner:
            yield from _causes(each) if each is not error else ()


class Statement:
    """What a rewritten assert runs inside of."""

    def __init__(
        self, source: str, names: Sequence[str], operands: Sequence[Operand], *, catchable: bool
    ) -> None:
        """`names` are its variables. If `catchable`, the eval handles it, so it is never soft."""
        self._label = source
        self._names = names
        self._operands = operands
        self._catchable = catchable
        self._checks = current.get()()
        self._evidence: list[Evidence] = []

    def __enter__(self) -> Statement:
        if self._checks:
            for operand in self._operands:
                _refuse_if_always_true(sys._getframe(1), *operand)
            self._earlier_calls = self._checks.calls.made
            self._earlier = len(self._checks.made)
        self._token = exhibits.set(self._evidence)
        return self

    @property
    def is_check(self) -> bool:
        return self._checks is not None

    def label(self, message: object) -> None:
        if isinstance(message, str) and message.strip() and "\n" not in message.strip():
            self._label = one_line(message, MAX_LABEL)

    def refuse_a_tuple(self) -> None:
        if self._checks:
            message = "an assert of a tuple is always true. Drop the brackets around its message."
            raise ReevalError(Code.MISUSE, message)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        exhibits.reset(self._token)
        if error is not None and not isinstance(error, AssertionError):
            return False
        checks, frame = self._checks, sys._getframe(1)
        if error:
            named = (frame.f_locals.get(name) for name in self._names)
            self._evidence += (value for value in named if isinstance(value, Evidence))
        if not checks:
            if error:
                _exhibit(self._evidence, error)
            return False
        if error and any(check.failure is error for check in checks.made[self._earlier :]):
            return False
        if mistake := checks.calls.never_awaited(frame, self._earlier_calls):
            raise mistake from None
        soft = _soft.get() and not self._catchable
        checks.add(self._label, error, self._evidence, soft=soft)
        return soft


def _refuse_if_always_true(
    frame: FrameType, name: str, attribute: str | None, is_called: bool
) -> None:
    """A method is true, and so is a coroutine, so the assert would pass without a look."""
    value = frame.f_locals.get(name, frame.f_globals.get(name))
    if attribute:
        name, value = f"{name}.{attribute}", inspect.getattr_static(value, attribute, None)
    if inspect.iscoroutinefunction(value) if is_called else inspect.iscoroutine(value):
        message = f"{name}{'()' * is_called} was never awaited. Put await before it."
        raise ReevalError(Code.NOT_AWAITED, message)
    if attribute and inspect.isfunction(value) and not is_called:
        raise ReevalError(Code.MISUSE, f"{name} is a method, which is always true. Call it.")
