"""The `not_worse` gates of a run, which together fail identical arms in at most 5% of runs.

Half of that goes to finding single variants that are worse, and half to a loss in all together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from pytest_reeval.results import statistics
from pytest_reeval.results.arms import Sample, tally
from pytest_reeval.results.gates import POOLED_LOSS
from pytest_reeval.results.lift import Measured
from pytest_reeval.results.record import AttemptRecord, Lift
from pytest_reeval.results.statistics import ALPHA, Pair


def failures(variants: Sequence[Measured]) -> dict[int, str]:
    """Why each variant that fails its gate does so, by its index."""
    lifts = {
        n: each.lift for n, each in enumerate(variants) if each.lift and not each.lift.is_mixed
    }
    if not any(lift.points < 0 for lift in lifts.values()):
        return {}
    # Early stop has made the correction already.
    shown = [index for index, lift in lifts.items() if lift.was_stopped]
    rest = [index for index in lifts if index not in shown]
    level = ALPHA / 2 - sum(_chance_of_false_stop(variants[index]) for index in lifts)
    shown += (rest[n] for n in statistics.worse_among([variants[i].pairs for i in rest], level))
    found = {
        index: _loss(variants[index].arm[0].cell.name, lifts[index])
        for index in shown
        if lifts[index].verdict == "made it worse"
    }
    if not found and (failure := _pooled_failure([variants[index] for index in lifts])):
        return {min(lifts, key=lambda index: lifts[index].points): failure}
    return found


def _chance_of_false_stop(variant: Measured) -> float:
    if not variant.early_stop:
        return 0
    pairs = sum(sample.cell.runs for sample in variant.arm)
    return statistics.chance_of_false_stop(pairs, variant.arm[0].worse_comparisons) / 2


def _loss(name: str, lift: Lift) -> str:
    return f"{name} made it worse by {-lift.points:.0f} points: {lift.counts}"


def _pooled_failure(variants: Sequence[Measured]) -> str | None:
    """Variants of one control are one side, since its attempts must not count twice."""
    controls: dict[tuple[str, str], Sample] = {}
    sides: dict[tuple[str, str], list[AttemptRecord]] = defaultdict(list)
    for sample in (sample for each in variants for sample in each.arm):
        if sample.control and sample.is_comparable:
            controls[key := (sample.case.id, sample.control.cell.key)] = sample.control
            sides[key] += sample.attempts
    pairs: list[Pair] = [(tally(controls[key].attempts), tally(sides[key])) for key in controls]
    found = statistics.compare(pairs) if len(variants) > 1 else None
    if not found or found.verdict != "made it worse":
        return None
    return (
        f"the run's {len(variants):,} {POOLED_LOSS} by "
        f"{-100 * found.difference:.3g} points (p = {found.p:.2g}). This one lost the most"
    )
