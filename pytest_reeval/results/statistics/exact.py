"""Exact tests: how rare a total would be if each case's attempts were dealt to arms at random."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import compress, count
from typing import NamedTuple

from pytest_reeval.results.statistics.verdict import ALPHA

NEGLIGIBLE = 1e-20
"""Tails below this are dropped, which keeps hundreds of cases quick."""


class Distribution(NamedTuple):
    """The chances of `lowest` and of each whole number after it."""

    lowest: int
    chances: Sequence[float]


def log_comb(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def can_decide(sizes: Iterable[tuple[int, int]], comparisons: int) -> bool:
    """Whether the most one-sided result would get a verdict, given each case's two arm sizes."""
    deals = sum(log_comb(control + variant, variant) for control, variant in sizes)
    return _doubled(math.exp(-deals)) * comparisons <= ALPHA


def sum_of(cases: Iterable[Distribution]) -> Distribution:
    total = Distribution(0, [1.0])
    for case in cases:
        total = _trim(_add(total, _trim(case)))
    return total


def two_sided_p(cases: Iterable[Distribution], observed: int) -> float:
    """Twice the smaller tail of the cases' sum."""
    total = sum_of(cases)
    at = observed - total.lowest
    return _doubled(min(sum(total.chances[: max(0, at + 1)]), sum(total.chances[max(0, at) :])))


def rounded(p: float) -> float:
    """So that a p of exactly ALPHA does not land on either side of it by accident."""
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
    kept = list(compress(count(), map(NEGLIGIBLE.__lt__, whole.chances)))
    return Distribution(whole.lowest + kept[0], whole.chances[kept[0] : kept[-1] + 1])
