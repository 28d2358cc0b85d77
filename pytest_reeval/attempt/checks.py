"""Recording each assert of an eval as a check."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from pytest_reeval.attempt.calls import Calls, not_awaited
from pytest_reeval.attempt.evidence import Evidence, Verdict, current_evidence
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Trace
from pytest_reeval.common.text import one_line

__tracebackhide__ = True

MAX_CHECKS = 100_000
MAX_EVIDENCE_SHOWN = 5
MAX_LABEL_CHARACTERS = 200

current: ContextVar[Callable[[], Checks | None]] = ContextVar("checks", default=lambda: None)
"""The checks of the running eval. Outside its body and the body's tasks, an assert is no check.

The reference is weak, since asyncio keeps cancelled timers and their contexts for a long while.
"""

_is_soft: ContextVar[bool] = ContextVar("soft", default=False)

Operand = tuple[str, str | None, bool]
"""An expression that an assert tests: a variable, an attribute of it, and whether it is called."""


class FailedElsewhere(AssertionError):
    """A failed check from outside Python, as in a YAML case. It is shown with no traceback."""


@dataclass(frozen=True)
class CheckResult:
    label: str
    soft: bool
    failure: AssertionError | None = None
    by_judge: bool = False
    task: asyncio.Task[Any] | None = None

    @property
    def went_unnoticed(self) -> bool:
        """Whether the failure ended a task, and nothing has asked that task for its result."""
        return getattr(self.task, "_log_traceback", False)

    @property
    def message(self) -> str | None:
        if self.failure is None:
            return None
        notes = getattr(self.failure, "__notes__", ())
        text = "\n".join([str(self.failure), *notes]).strip()
        return text if text.startswith(self.label) else f"{self.label}\n{text}".strip()


class Checks:
    """The checks that one attempt has made."""

    def __init__(self, calls: Calls, trace: Trace) -> None:
        self.calls = calls
        self.made: list[CheckResult] = []
        self._trace = trace

    @contextmanager
    def softly(self) -> Iterator[None]:
        token = _is_soft.set(True)
        try:
            yield
        finally:
            _is_soft.reset(token)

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
            _add_evidence_notes(evidence, failure)
            with suppress(RuntimeError):
                task = asyncio.current_task()
        by_judge = any(isinstance(each, Verdict) for each in evidence)
        self.made.append(CheckResult(label, soft, failure, by_judge, task))
        self._trace("check", f"{'FAILED' if failure else 'passed'}: {label}")

    def failed(self, raised: BaseException | None) -> list[CheckResult]:
        """Return the failures that fail the eval: the soft ones, and any that caused `raised`."""
        escaped = set(map(id, _causes(raised)))
        return [c for c in self.made if c.failure and (c.soft or id(c.failure) in escaped)]


def _add_evidence_notes(evidence: Sequence[Evidence], failure: AssertionError) -> None:
    distinct = {id(each): each for each in evidence}
    for each in list(distinct.values())[-MAX_EVIDENCE_SHOWN:]:
        failure.add_note(f"\n{each.explain()}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, its causes, and the members of each exception group among them."""
    if error is not None:
        yield error
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
        for each in inner:
            yield from _causes(each) if each is not error else ()


class AssertStatement:
    """The context manager that a rewritten assert runs in, which records it as a check."""

    def __init__(
        self, source: str, names: Sequence[str], operands: Sequence[Operand], *, catchable: bool
    ) -> None:
        """`names` are the assert's variables.

        An assert is `catchable` if the eval handles its failure, and is then never soft.
        """
        self._label = source
        self._names = names
        self._operands = operands
        self._catchable = catchable
        self._checks = current.get()()
        self._evidence: list[Evidence] = []

    def __enter__(self) -> AssertStatement:
        if self._checks:
            for operand in self._operands:
                _refuse_if_always_true(sys._getframe(1), *operand)
            self._calls_before = self._checks.calls.count
            self._checks_before = len(self._checks.made)
        self._token = current_evidence.set(self._evidence)
        return self

    @property
    def is_check(self) -> bool:
        return self._checks is not None

    def label(self, message: object) -> None:
        """Use the assert's message as the check's label, if it is one line of text."""
        if isinstance(message, str) and message.strip() and "\n" not in message.strip():
            self._label = one_line(message, MAX_LABEL_CHARACTERS)

    def refuse_a_tuple(self) -> None:
        if self._checks:
            message = "an assert of a tuple is always true. Drop the brackets around its message."
            raise ReevalError(Code.MISUSE, message)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        current_evidence.reset(self._token)
        if error is not None and not isinstance(error, AssertionError):
            return False
        checks, frame = self._checks, sys._getframe(1)
        if error:
            named = (frame.f_locals.get(name) for name in self._names)
            self._evidence += (value for value in named if isinstance(value, Evidence))
        if not checks:
            if error:
                _add_evidence_notes(self._evidence, error)
            return False
        # An assert in a helper that this one calls may have recorded the failure already.
        if error and any(check.failure is error for check in checks.made[self._checks_before :]):
            return False
        if mistake := checks.calls.never_awaited(frame, self._calls_before):
            raise mistake from None
        soft = _is_soft.get() and not self._catchable
        checks.add(self._label, error, self._evidence, soft=soft)
        return soft


def _refuse_if_always_true(
    frame: FrameType, name: str, attribute: str | None, is_called: bool
) -> None:
    """Raise for an assert of a method or of a coroutine, which would pass whatever happened."""
    value = frame.f_locals.get(name, frame.f_globals.get(name))
    if attribute:
        name, value = f"{name}.{attribute}", inspect.getattr_static(value, attribute, None)
    if inspect.iscoroutinefunction(value) if is_called else inspect.iscoroutine(value):
        raise not_awaited(f"{name}()" if is_called else name)
    if attribute and inspect.isfunction(value) and not is_called:
        raise ReevalError(Code.MISUSE, f"{name} is a method, which is always true. Call it.")
