"""Tokens and money, counted one way for every model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `input` leaves out cached tokens, and `reasoning` is a part of `output`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def __add__(self, other: Usage) -> Usage:
        return Usage(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def total_usage(parts: Iterable[Usage | None]) -> Usage | None:
    """Return the sum, or None if any part is unmeasured or there are no parts."""
    every = list(parts)
    known = [part for part in every if part is not None]
    return sum(known, Usage()) if known and len(known) == len(every) else None


def total_cost(parts: Iterable[float | None]) -> float | None:
    """Return the sum, or None if any part is unmeasured or there are no parts."""
    every = list(parts)
    known = [part for part in every if part is not None]
    return sum(known) if known and len(known) == len(every) else None
