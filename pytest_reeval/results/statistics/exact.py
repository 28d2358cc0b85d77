"""Exact tests, which ask how rare a total would be if attempts were assigned to arms at random."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_reeval.results.statistics.verdict import ALPHA

NEGLIGIBLE_CHANCE = 1e-20
"""Smaller chances are dropped from the tails, which keeps hundreds of cases quick."""


class Distribution(NamedTuple):
    """The chance of `lowest`, and of each whole number after it."""

    lowest: int
    chances: Sequence[float]


def log_comb(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def can_decide(sizes: Iterable[tuple[int, int]], comparisons: int) -> bool:
    """Return whether the most one-sided result would get a verdict, given each case's arm sizes."""
    splits = sum(log_comb(control + variant, variant) for control, variant in sizes)
    return _doubled(math.exp(-splits)) * comparisons <= ALPHA


def sum_of(cases: Iterable[Distribution]) -> Distribution:
    """Return the distribution of the sum of independent cases."""
    total = Distribution(0, [1.0])
    for case in cases:
        total = _trim(_add(total, _trim(case)))
    return total


def two_sided_p(cases: Iterable[Distribution], observed: int) -> float:
    """Return twice the smaller tail of the cases' sum."""
    total = sum_of(cases)
    at = observed - total.lowest
    return _doubled(min(sum(total.chances[: max(0, at + 1)]), sum(total.chances[max(0, at) :])))


def rounded(p: float) -> float:
    """Round a p-value, so that floating-point error cannot push exactly ALPHA to either side."""
    return float(f"{p:.10g}")


def _doubled(tail: float) -> float:
    return min(1.0, rounded(2 * tail))


def _add(*both: Distribution) -> Distribution:
    narrow, wide = sorted(both, key=lambda one: len(one.chances))
    width = len(wide.chances)
    chances = [0.0] * (width + len(narrow.chances) - 1)
    for at, weight in enumerate(narrow.chances):
        so_far = zip(chances[at : at + width], wide.chances, strict=True)
        chances[at : at + width] = [total + weight * chance for total, chance in so_far]
    return Distribution(wide.lowest + narrow.lowest, chances)


def _trim(whole: Distribution) -> Distribution:
    kept = [at for at, chance in enumerate(whole.chances) if chance > NEGLIGIBLE_CHANCE]
    return Distribution(whole.lowest + kept[0], whole.chances[kept[0] : kept[-1] + 1])
