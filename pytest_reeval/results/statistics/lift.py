"""Tests whether a variant passes more often than its control, and estimates by how much."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_reeval.results.statistics.early_stop import chance_of_false_stop
from pytest_reeval.results.statistics.exact import Distribution, log_comb, two_sided_p
from pytest_reeval.results.statistics.rates import Pair, Tally, measured, score_interval
from pytest_reeval.results.statistics.verdict import ALPHA, RateComparison, decide


class PooledRate(NamedTuple):
    """An arm's pass rate over all cases, and its effective number of attempts."""

    rate: float
    size: float


def compare_rates(
    pairs: Sequence[Pair], *, comparisons: int = 1, sequential: bool = False
) -> RateComparison | None:
    """Return the lift over all cases, or None if no case has counted attempts on both sides.

    `comparisons` is the number of variants that share the eval's 5% of false verdicts. Pass
    `sequential=True` if early stop was on and did not stop this variant. The test then uses only
    the part of the 5% that early stop did not spend. If it did stop, call `compare_stopped`.
    """
    cases = measured(pairs)
    if not cases:
        return None
    control, variant = pool(cases)
    method, correlation = "newcombe", 0.0
    if len(cases) > 1 and all(tally.counted == 1 for case in cases for tally in case):
        method, correlation = "newcombe-paired", _correlation(cases)
    elif len(cases) > 1:
        is_even = all(c.counted == v.counted for c, v in cases)
        method = "newcombe-pooled" if is_even else "newcombe-weighted"

    level = ALPHA / comparisons
    if sequential:
        level -= chance_of_false_stop(sum(min(c.counted, v.counted) for c, v in cases), comparisons)
    passes = sum(v.passed for _, v in cases)
    p = min(1.0, two_sided_p((hypergeometric(*case) for case in cases), passes) * (ALPHA / level))
    difference = lift(control, variant)
    lo, hi = newcombe(control, variant, correlation)
    return RateComparison(difference, lo, hi, method, p, decide(difference, p))


def pool(cases: Sequence[Pair]) -> tuple[PooledRate, PooledRate]:
    """Pool each arm with the same Mantel-Haenszel weights, so that attempts which one arm lost
    cannot look like a lift. With equal runs in both arms, these are the plain pooled counts."""
    weights = [c.counted * v.counted / (c.counted + v.counted) for c, v in cases]
    total = math.fsum(weights)

    def pooled(tallies: Sequence[Tally]) -> PooledRate:
        weighted = list(zip(weights, tallies, strict=True))
        rate = math.fsum(weight * tally.rate for weight, tally in weighted) / total
        size = total**2 / math.fsum(weight**2 / tally.counted for weight, tally in weighted)
        return PooledRate(rate, size)

    return pooled([c for c, _ in cases]), pooled([v for _, v in cases])


def lift(control: PooledRate, variant: PooledRate) -> float:
    return round(variant.rate - control.rate, 12) or 0.0  # Equal rates give exactly 0, unsigned.


def newcombe(
    control: PooledRate, variant: PooledRate, correlation: float = 0.0
) -> tuple[float, float]:
    """Return Newcombe's 95% interval for the difference between two rates."""

    def margin(a: float, b: float) -> float:
        return math.sqrt(a**2 + b**2 - 2 * correlation * a * b)

    control_lo, control_hi = score_interval(*control)
    variant_lo, variant_hi = score_interval(*variant)
    difference = lift(control, variant)
    return (
        difference - margin(variant.rate - variant_lo, control_hi - control.rate),
        difference + margin(variant_hi - variant.rate, control.rate - control_lo),
    )


def _correlation(cases: Sequence[Pair]) -> float:
    """Return the phi coefficient of cases run once in each arm, with Newcombe's correction."""
    table = Counter((control.passed, variant.passed) for control, variant in cases)
    both, neither, wins, losses = table[1, 1], table[0, 0], table[0, 1], table[1, 0]
    margins = (both + wins) * (both + losses) * (neither + wins) * (neither + losses)
    agreement: float = both * neither - wins * losses
    if agreement > 0:
        agreement = max(0, agreement - len(cases) / 2)
    return agreement / math.sqrt(margins) if margins else 0.0


def hypergeometric(control: Tally, variant: Tally) -> Distribution:
    """Return the distribution of how many of a case's passes fall to the variant by chance."""
    passes = control.passed + variant.passed
    splits = log_comb(control.counted + variant.counted, passes)
    shares = range(max(0, passes - control.counted), min(passes, variant.counted) + 1)
    ways = (log_comb(variant.counted, k) + log_comb(control.counted, passes - k) for k in shares)
    return Distribution(shares.start, [math.exp(way - splits) for way in ways])
