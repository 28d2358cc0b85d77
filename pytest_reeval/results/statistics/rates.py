"""The statistics of a single pass rate: its interval, pass@k and pass^k."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

from pytest_reeval.results.statistics.verdict import ALPHA

Z = NormalDist().inv_cdf(1 - ALPHA / 2)


class Tally(NamedTuple):
    passed: int
    counted: int

    @property
    def rate(self) -> float:
        return self.passed / self.counted


Pair = tuple[Tally, Tally]
"""One case: the control's tally, then the variant's."""


def measured(pairs: Iterable[Pair]) -> list[Pair]:
    """Return the cases that have counted attempts on both sides."""
    return [(control, variant) for control, variant in pairs if control.counted and variant.counted]


def wilson(tally: Tally) -> tuple[float, float]:
    """Return the 95% Wilson interval of a pass rate."""
    return score_interval(tally.rate, tally.counted) if tally.counted else (0.0, 1.0)


def score_interval(rate: float, size: float) -> tuple[float, float]:
    def lower(share: float) -> float:
        # This is Wilson's bound, rearranged so that it is exactly 0 when the share is 0.
        reach = Z * math.sqrt(Z**2 + 4 * size * share * (1 - share))
        return 2 * size * share**2 / (2 * size * share + Z**2 + reach)

    return lower(rate), 1 - lower(1 - rate)


def pass_all_k(tally: Tally, k: int) -> float | None:
    """Return an unbiased estimate of pass^k, the chance that all of k attempts pass."""
    if k > tally.counted:
        return None
    return math.comb(tally.passed, k) / math.comb(tally.counted, k)


def pass_at_k(tally: Tally, k: int) -> float | None:
    """Return an unbiased estimate of pass@k, the chance that any of k attempts passes."""
    all_fail = pass_all_k(Tally(tally.counted - tally.passed, tally.counted), k)
    return None if all_fail is None else 1 - all_fail
