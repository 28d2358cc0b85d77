"""Estimates how many runs of each arm and case are needed to get a verdict."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import count
from statistics import NormalDist, fmean

from pytest_reeval.results.statistics.exact import can_decide
from pytest_reeval.results.statistics.lift import lift, pool
from pytest_reeval.results.statistics.rates import Pair, Z, measured
from pytest_reeval.results.statistics.verdict import ALPHA

POWER = 0.8


# This is asked once for each case, and takes time in proportion to their number.
@functools.cache
def runs_to_decide(cases: int, *, comparisons: int = 1) -> int:
    """Return the fewest runs at which any verdict is possible."""
    cases = max(cases, 1)
    return next(runs for runs in count(1) if can_decide([(runs, runs)] * cases, comparisons))


def runs_to_reach(min_lift: float, cases: int) -> int | None:
    """Return the fewest runs at which the interval's lower end could reach `min_lift`, if any."""
    if min_lift >= 1:
        return None
    # When all n attempts pass against none, the lower end is 1 - sqrt(2) Z^2 / (n + Z^2).
    attempts = Z**2 * (math.sqrt(2) / (1 - min_lift) - 1)
    return max(1, math.ceil(attempts / cases))


def runs_to_settle(pairs: Sequence[Pair], *, comparisons: int = 1) -> int | None:
    """Return about how many runs would detect the difference seen, or None if there is none."""
    cases = measured(pairs)
    if not cases:
        return None
    gain = abs(lift(*pool(cases))) * len(cases)
    if not gain:
        return None
    # Fleiss's sample size, summed over cases: runs * gain - 1 = noise * sqrt(runs).
    if_same = sum(2 * _variance(fmean((c.rate, v.rate))) for c, v in cases)
    if_real = sum(_variance(c.rate) + _variance(v.rate) for c, v in cases)
    z = NormalDist().inv_cdf
    noise = z(1 - ALPHA / comparisons / 2) * math.sqrt(if_same) + z(POWER) * math.sqrt(if_real)
    runs = ((noise + math.sqrt(noise**2 + 4 * gain)) / (2 * gain)) ** 2
    return max(math.ceil(runs), runs_to_decide(len(cases), comparisons=comparisons))


def _variance(rate: float) -> float:
    return rate * (1 - rate)
