"""The values that evals assert on. Each is true or false, and can say why."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line, tail
from pytest_reeval.spec.values import show_seconds

if TYPE_CHECKING:
    from pytest_reeval.sandbox.process import Completed

__tracebackhide__ = True

exhibits: ContextVar[list[Evidence] | None] = ContextVar("exhibits", default=None)
"""What the assert that is being evaluated has looked at."""


class Evidence(ABC):
    @property
    @abstractmethod
    def passed(self) -> bool: ...

    @abstractmethod
    def explain(self) -> str: ...

    def present(self) -> None:
        if (shown := exhibits.get()) is not None:
            shown.append(self)

    def __bool__(self) -> bool:
        self.present()
        return self.passed

    def __await__(self) -> NoReturn:
        raise ReevalError(Code.MISUSE, f"{self!r} is a result already. Drop the await.")


class Match(Evidence):
    """What a matcher found. It equals `True` or `False`."""

    def __init__(self, passed: bool, explain: Callable[[], str]) -> None:
        self._passed = passed
        self._explain = explain

    @property
    def passed(self) -> bool:
        return self._passed

    def explain(self) -> str:
        return self._explain()

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(self._passed)

    def __repr__(self) -> str:
        return repr(self._passed)


@dataclass(frozen=True)
class Printed:
    """One output of a command."""

    ends: str
    """All of it or, if it is long, its start and its end."""

    read: Callable[[], str] | None = None
    """Gives all of a long one, which is not in memory until a check asks for it."""

    @cached_property
    def text(self) -> str:
        return self.read() if self.read else self.ends


@dataclass(frozen=True, kw_only=True, repr=False)
class ExecResult(Evidence):
    """A command that has ended. True if its exit code is 0."""

    command: str
    exit_code: int
    printed: tuple[Printed, Printed]
    truncated: bool
    """Whether the middle of an output was dropped, for its size."""

    timed_out: bool
    duration: float

    @classmethod
    def of(cls, command: str, done: Completed, stdout: Printed, stderr: Printed) -> ExecResult:
        return cls(
            command=command,
            exit_code=done.exit_code,
            printed=(stdout, stderr),
            truncated=any(spool.is_past_limit for spool in done.spools),
            timed_out=done.timed_out,
            duration=done.duration,
        )

    @property
    def stdout(self) -> str:
        return self.printed[0].text

    @property
    def stderr(self) -> str:
        return self.printed[1].text

    @property
    def passed(self) -> bool:
        return self.exit_code == 0 and not self.timed_out

    @property
    def ending(self) -> str:
        how = "timed out" if self.timed_out else f"exit code {self.exit_code}"
        return f"{how} after {show_seconds(self.duration)}"

    def explain(self) -> str:
        outputs = {"stdout": self.printed[0].ends, "stderr": self.printed[1].ends}
        shown = [f"  {name}:\n{tail(text)}" for name, text in outputs.items() if text.strip()]
        ending = self.ending if shown else f"{self.ending}, with no output"
        return "\n".join([f"$ {one_line(self.command)}", f"  {ending}", *shown])

    def __repr__(self) -> str:
        return f"<exit code {self.exit_code}>"


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdict(Evidence):
    """A judge's answer. True if its score, the probability of yes, reaches the threshold."""

    question: str
    score: float
    threshold: float
    reason: str
    model: str

    @property
    def passed(self) -> bool:
        return self.score >= self.threshold

    def explain(self) -> str:
        relation = "reaches" if self.passed else "is below"
        return (
            f"judge score {self.score:.2f} {relation} {self.threshold:g} for "
            f'"{one_line(self.question)}"\n  {self.model}: {one_line(self.reason, 1000)}'
        )

    def __repr__(self) -> str:
        return f"<score {self.score:.2f} of {self.threshold:g}>"
