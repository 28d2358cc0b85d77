"""Verdicts that stay valid however often they are looked at.

Pair run n of the control with run n of the variant, in each case. A win is a pair that only the
variant passed, a loss one that only the control passed, and a tie any other with both counted.
After each complete round, call `sequential` with the totals. Once it gives a verdict, stop and
report `compare_stopped`. If it never does, report `compare(..., sequential=True)`.
"""

from __future__ import annotations

import functools
import math
import sys
from bisect import bisect_left
from itertools import pairwise

from pytest_reeval.results.statistics.verdict import ALPHA, Comparison, Verdict, decide

_STAKES = [(step + 0.5) / 200 for step in range(200)]
_RESOLUTION = 10_000


def e_value(wins: int, losses: int) -> float:
    """The evidence that the arms differ. With identical arms, the chance that it ever reaches x
    is at most 1/x (Ville's inequality)."""
    n = wins + losses
    try:
        return (1 << n) / ((n + 1) * math.comb(n, wins))
    except OverflowError:
        return sys.float_info.max


def sequential(wins: int, losses: int, *, comparisons: int = 1) -> Verdict:
    """The verdict so far. Anything but "can't tell yet" allows a stop."""
    return decide(wins - losses, _p(wins, losses, comparisons))


def compare_stopped(wins: int, losses: int, ties: int, *, comparisons: int = 1) -> Comparison:
    """The lift after at least one pair, with an interval that holds whenever the run stopped."""
    difference = (wins - losses) / (wins + losses + ties)
    lo, hi = _lowest_lift(wins, losses, ties), -_lowest_lift(losses, wins, ties)
    p = _p(wins, losses, comparisons)
    return Comparison(difference, lo, hi, "confidence-sequence", p, decide(difference, p))


@functools.cache
def chance_of_false_stop(pairs: int, comparisons: int) -> float:
    """The most often that `sequential` stops identical arms within this many pairs.

    Wins and losses are then tosses of a fair coin. This follows every path on which there is no
    tie and each toss is looked at; ties and whole rounds only take looks away.
    """
    running, fewest = [1.0], 0  # The chances of `fewest` wins and of each number after it.
    stopped = 0.0
    ways = 1  # C(n, fewest), kept up step by step because math.comb is slow on thousands.
    for n in range(1, pairs + 1):
        running = [(a + b) / 2 for a, b in pairwise([0.0, *running, 0.0])]
        ways = ways * n // (n - fewest)
        while comparisons * ((n + 1) * ways / (1 << n)) <= ALPHA:
            stopped += running.pop(0) + running.pop()
            ways = ways * (n - fewest) // (fewest + 1)
            fewest += 1
    return stopped


def _p(wins: int, losses: int, comparisons: int) -> float:
    return min(1.0, comparisons / e_value(wins, losses))


def _lowest_lift(wins: int, losses: int, ties: int) -> float:
    """The lowest lift that betting against, pair by pair, would not have multiplied a stake by
    2 / ALPHA. At a lift of 0, this bet and its mirror image average to `e_value`."""

    def is_plausible(step: int) -> bool:
        lift = step / _RESOLUTION
        logs = [
            wins * math.log1p(stake * (1 - lift) / (1 + lift))
            + losses * math.log1p(-stake)
            + ties * math.log1p(-stake * lift / (1 + lift))
            for stake in _STAKES
        ]
        enough = math.log(2 / ALPHA * len(_STAKES))
        return max(logs) < enough and sum(math.exp(log - enough) for log in logs) < 1

    steps = range(1 - _RESOLUTION, _RESOLUTION + 1)
    return (bisect_left(steps, True, key=is_plausible) - _RESOLUTION) / _RESOLUTION
