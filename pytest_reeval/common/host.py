"""What the user's machine and the run lend to the parts that do the work."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypeVar

T = TypeVar("T")

Phase = Literal[
    "plan",
    "image",
    "container",
    "env",
    "broker",
    "harness",
    "check",
    "judge",
    "gateway",
    "teardown",
]


class Trace(Protocol):
    def __call__(self, phase: Phase, message: str, *, raw: object = None) -> None:
        """Note one step, which `-v` prints. A step with a `raw` JSON payload needs `-vv`."""


class Once(Protocol):
    async def __call__(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work` once in the whole run, across xdist workers, and share what came of it.

        The result must be JSON. A `ReevalError` is raised to every caller.
        """


@dataclass(frozen=True, kw_only=True)
class Host:
    root: Path
    """The project's folder."""

    variables: Mapping[str, str] = field(repr=False)
    """The shell's variables, over `.env.local`, over `.env`."""

    say: Callable[[str], None]
    """Tell the user a line of progress or a warning. Safe to call from any thread."""

    once: Once

    declared: frozenset[str] = frozenset()
    """The variables that the run's evals declare as secrets."""

    exposed: frozenset[str] = frozenset()
    """Those whose real values the sandbox that is being made may hold."""

    @property
    def cache(self) -> Path:
        return self.root / ".reeval" / "cache"
