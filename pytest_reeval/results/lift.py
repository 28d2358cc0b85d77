"""What a variant changed: its pass rate, its effort, and which checks show it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from pytest_reeval.results import statistics
from pytest_reeval.results.arms import Sample, both_ways, is_mixed, tally
from pytest_reeval.results.record import (
    AttemptRecord,
    CheckContrast,
    Count,
    Effort,
    Interval,
    Lift,
)
from pytest_reeval.results.statistics import Comparison, Pair, Tally

Attempts = Sequence[AttemptRecord]
Case = tuple[Attempts, Attempts]
"""The control's attempts, then the variant's."""

EFFORTS: dict[str, Callable[[AttemptRecord], float | None]] = {
    "agentMs": lambda attempt: attempt.agent_ms,
    "tokens": lambda attempt: attempt.usage.total if attempt.usage else None,
    "costUsd": lambda attempt: attempt.cost_usd,
    "toolCalls": lambda attempt: attempt.tool_calls,
}


class Measured:
    """An arm with its lift, if it is a variant that has one."""

    def __init__(self, arm: Sequence[Sample], *, early_stop: bool) -> None:
        self.arm = arm
        self.early_stop = early_stop
        self.lift = measure_lift(arm, early_stop=early_stop)

    @property
    def pairs(self) -> list[Pair]:
        cases = _cases([sample for sample in self.arm if sample.is_comparable])
        return [(tally(control), tally(variant)) for control, variant in cases]


class Bounded(Measured):
    """The same, with a verdict only if it holds whichever way the doubtful attempts went."""

    def __init__(self, arm: Sequence[Sample], *, early_stop: bool) -> None:
        super().__init__(arm, early_stop=early_stop)
        self.worst: Measured = self
        self.best: Measured = self
        if len(ways := both_ways(arm)) > 1:
            self.worst, self.best = (Measured(way, early_stop=early_stop) for way in ways)
        low, high = self.worst.lift, self.best.lift
        self.is_undecided = bool(low and high and low.verdict != high.verdict)
        if self.lift and low and high and low is not high:
            self.lift.verdict = "can't tell yet" if self.is_undecided else low.verdict
            self.lift.p = max(low.p, high.p)
            self.lift.points_range = Interval(lo=low.points, hi=high.points)


def last_round(arm: Sequence[Sample]) -> int | None:
    """The round after which early stop needs no more of a variant."""
    stops = [stopping_point(way) for way in both_ways(arm)]
    if len({stop and stop[1].verdict for stop in stops}) > 1:
        return None
    return max((stop[0] for stop in stops if stop), default=None)


def measure_lift(arm: Sequence[Sample], *, early_stop: bool = False) -> Lift | None:
    """A variant against its control, over the cases that have both whole."""
    samples = [sample for sample in arm if sample.is_comparable]
    if not samples:
        return None
    cases = _cases(samples)
    comparisons = samples[0].case.comparisons
    mixed = is_mixed(*(side for case in cases for side in case))
    stop = stopping_point(arm) if early_stop else None
    if stop:
        cases = [(_up_to(stop[0], control), _up_to(stop[0], variant)) for control, variant in cases]
    cases = [case for case in cases if all(tally(side).counted for side in case)]
    pairs = [(tally(control), tally(variant)) for control, variant in cases]
    found = (
        stop[1]
        if stop
        else statistics.compare(pairs, comparisons=comparisons, sequential=early_stop)
    )
    if found is None:
        return None
    undecided = found.verdict == "can't tell yet" and not mixed
    return Lift(
        vs=next(sample.control.cell.key for sample in samples if sample.control),
        control=_total(control for control, _ in pairs),
        variant=_total(variant for _, variant in pairs),
        points=_points(found.difference),
        interval=Interval(lo=_points(found.lo), hi=_points(found.hi)),
        method=found.method,
        p=found.p,
        verdict="can't tell yet" if mixed else found.verdict,
        is_mixed=mixed,
        runs_to_settle=statistics.runs_to_settle(pairs, comparisons=comparisons)
        if undecided
        else None,
        effort={} if mixed else dict(_efforts(cases, comparisons)),
        checks=list(_contrasts(cases)),
    )


def stopping_point(arm: Sequence[Sample]) -> tuple[int, Comparison] | None:
    """The first complete round after which the variant, and any `min_lift`, was decided.

    Run n of the control is paired with run n of the variant, so the order in which attempts
    happen to finish decides nothing.
    """
    samples = [sample for sample in arm if sample.is_comparable]
    if not samples:
        return None
    comparisons, min_lift = samples[0].case.comparisons, samples[0].cell.gate.min_lift
    sides = [
        [{attempt.n: attempt for attempt in side} for side in case] for case in _cases(samples)
    ]
    gains: Counter[int] = Counter()
    for n in range(1, max(sample.cell.runs for sample in samples) + 1):
        for sample, (control, variant) in zip(samples, sides, strict=True):
            if n <= sample.cell.runs and (n not in control or n not in variant):
                return None
            if n <= sample.cell.runs and control[n].counted and variant[n].counted:
                gains[(variant[n].outcome == "pass") - (control[n].outcome == "pass")] += 1
        # A loss must be clear enough to fail the gate, as no more runs will come to show it.
        needed = samples[0].worse_comparisons if gains[-1] > gains[1] else comparisons
        verdict = statistics.sequential(gains[1], gains[-1], comparisons=needed)
        if verdict != "can't tell yet":
            found = statistics.compare_stopped(
                gains[1], gains[-1], gains[0], comparisons=comparisons
            )
            if min_lift is None or not found.lo < min_lift <= found.hi:
                return n, found
    return None


def _cases(samples: Sequence[Sample]) -> list[Case]:
    return [(sample.control.attempts, sample.attempts) for sample in samples if sample.control]


def _up_to(n: int, attempts: Attempts) -> Attempts:
    return [attempt for attempt in attempts if attempt.n <= n]


def _points(fraction: float) -> float:
    return round(100 * fraction, 4)


def _total(tallies: Iterable[Tally]) -> Count:
    passed, counted = map(sum, zip(Tally(0, 0), *tallies, strict=True))
    return Count(passed=passed, counted=counted)


def _efforts(cases: Sequence[Case], comparisons: int) -> Iterator[tuple[str, Effort]]:
    for name, read in EFFORTS.items():

        def values(attempts: Attempts, read: Callable[..., float | None] = read) -> list[float]:
            return [value for a in attempts if a.counted and (value := read(a)) is not None]

        samples = [(values(control), values(variant)) for control, variant in cases]
        if shift := statistics.compare_effort(samples, comparisons=comparisons):
            yield name, Effort.model_validate(shift, from_attributes=True)


def _contrasts(cases: Sequence[Case]) -> Iterator[CheckContrast]:
    """Each check that both arms reached. In one attempt, a label holds if it always held."""
    results: dict[str, tuple[list[bool], list[bool]]] = defaultdict(lambda: ([], []))
    for case in cases:
        for side, attempts in enumerate(case):
            for attempt in attempts:
                held: dict[str, bool] = {}
                for check in attempt.checks if attempt.counted else ():
                    if check.status != "caught":
                        held[check.label] = held.get(check.label, True) and check.status == "pass"
                for label, passed in held.items():
                    results[label][side].append(passed)
    tallies = {
        label: (Tally(sum(control), len(control)), Tally(sum(variant), len(variant)))
        for label, (control, variant) in results.items()
        if control and variant
    }
    for label in sorted(tallies, key=lambda label: -_gap(tallies[label])):
        control, variant = pair = tallies[label]
        yield CheckContrast(
            label=label, control=_total([control]), variant=_total([variant]), kind=_kind(pair)
        )


def _gap(pair: Pair) -> float:
    return abs(pair[1].rate - pair[0].rate)


def _kind(pair: Pair) -> Literal["discriminates", "both-pass", "both-fail", "mixed"]:
    """Over many runs, a small gap tells the arms apart too."""
    if all(side.passed == side.counted for side in pair):
        return "both-pass"
    if not any(side.passed for side in pair):
        return "both-fail"
    found = statistics.compare([pair])
    is_real = found and found.verdict != "can't tell yet"
    return "discriminates" if is_real or _gap(pair) >= 0.5 else "mixed"
