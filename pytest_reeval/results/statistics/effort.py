"""Whether a variant takes more or less time, tokens, money or tool calls than its control."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from pytest_reeval.results.statistics.exact import Distribution, can_decide, two_sided_p
from pytest_reeval.results.statistics.verdict import ALPHA

MOST_FOR_EXACT = 30
"""With more attempts than this the normal approximation is close, and much quicker."""

Samples = tuple[Sequence[float], Sequence[float]]
"""One case: the control's measurements, then the variant's."""


@dataclass(frozen=True)
class Shift:
    control: float
    variant: float
    """Medians. Over several cases, the median of the cases' medians."""

    p: float | None
    """Corrected for `comparisons`. None if so few attempts could never give a verdict."""

    verdict: Literal["more", "fewer", "can't tell yet"]


class _Ranks(NamedTuple):
    """One case's midranks, doubled to make them whole."""

    every: list[int]
    variant: list[int]


def compare_effort(cases: Sequence[Samples], *, comparisons: int = 1) -> Shift | None:
    """Mann-Whitney with ranks taken within each case, or None if no case has both sides."""
    cases = [(control, variant) for control, variant in cases if control and variant]
    if not cases:
        return None
    control = median(median(c) for c, _ in cases)
    variant = median(median(v) for _, v in cases)
    if not can_decide(((len(c), len(v)) for c, v in cases), comparisons):
        return Shift(control, variant, None, "can't tell yet")
    excess, p = rank_test(cases)
    p = min(1.0, p * comparisons)
    # Cases that pull both ways can move the ranks against the medians, which is no clear answer.
    if p > ALPHA or excess * (variant - control) < 0:
        return Shift(control, variant, p, "can't tell yet")
    return Shift(control, variant, p, "more" if excess > 0 else "fewer")


def rank_test(cases: Sequence[Samples]) -> tuple[int, float]:
    """How far the variant's ranks are above what chance would give it, and the two-sided p."""
    ranked = [_rank(c, v) for c, v in cases if len({*c, *v}) > 1]
    observed = sum(sum(case.variant) for case in ranked)
    excess = observed - sum(len(case.variant) * (len(case.every) + 1) for case in ranked)
    if sum(len(case.every) for case in ranked) <= MOST_FOR_EXACT:
        return excess, two_sided_p(map(_rank_sums, ranked), observed)
    # Ties make the sum move in long steps. Correcting by half the longest keeps a few odd
    # attempts among many equal ones from passing for a shift.
    step = max(b - a for case in ranked for a, b in pairwise(case.every))
    spread = math.sqrt(2 * sum(map(_variance, ranked)))
    return excess, math.erfc(max(0, abs(excess) - step / 2) / spread)


def _rank(control: Sequence[float], variant: Sequence[float]) -> _Ranks:
    values = sorted([*control, *variant])
    rank = {x: bisect_left(values, x) + bisect_right(values, x) + 1 for x in values}
    return _Ranks([rank[x] for x in values], [rank[x] for x in variant])


def _variance(case: _Ranks) -> float:
    n, drawn = len(case.every), len(case.variant)
    return drawn * (n - drawn) / (n * (n - 1)) * sum((rank - n - 1) ** 2 for rank in case.every)


def _rank_sums(case: _Ranks) -> Distribution:
    """The variant's sum of ranks, over every way to deal them."""
    drawn = len(case.variant)
    # ways[k] counts the ways for k ranks to reach each sum, as the 64-bit digits of one integer.
    ways = [1] + [0] * drawn
    for rank in case.every:
        for k in range(drawn, 0, -1):
            ways[k] += ways[k - 1] << 64 * rank
    counts = array("Q", ways[drawn].to_bytes(8 * (sum(case.every) + 1), "little"))
    deals = math.comb(len(case.every), drawn)
    return Distribution(0, [count / deals for count in counts])
