"""Everything in a record that follows from its attempts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_reeval.common.text import plural
from pytest_reeval.common.usage import total_cost
from pytest_reeval.results import not_worse, statistics
from pytest_reeval.results.arms import Sample, arms, bounds, groups, other_models, tally
from pytest_reeval.results.gates import (
    MIXED_GATE,
    fails_the_run,
    has_not_worse,
    is_undecided,
    min_lift_failure,
    rate_failure,
    rule,
)
from pytest_reeval.results.lift import Bounded, Measured
from pytest_reeval.results.record import (
    AttemptRecord,
    Cell,
    Counts,
    Eval,
    Family,
    Interval,
    Outcome,
    Run,
    Summary,
)

K = 3
"""The k of pass@k and pass^k."""

_WORST_FIRST: Sequence[Outcome] = ("fail", "infra_error", "pass", "skipped")


def score_run(run: Run) -> None:
    run.families = score(list(groups(run.evals).values()), early_stop=run.early_stop)
    attempts = list(run.attempts)
    paid = list(run.paid_attempts)
    run.summary = Summary(evals=len(run.evals), estimate_usd=sum(a.estimate_usd for a in paid))
    if (cost := _cost(paid)) is not None:
        run.summary.cost_usd = cost + run.other_cost_usd
    _count(run.summary, attempts)


def score(every: Sequence[Sequence[Eval]], *, early_stop: bool) -> list[Family]:
    """Fill in the cells of these groups of evals. A group of several cases makes a family.

    The run's `not_worse` gates are decided together, so give all that have one or none of them.
    """
    measured = [[Bounded(arm, early_stop=early_stop) for arm in arms(cases)] for cases in every]
    gated = [each for group in measured for each in group if has_not_worse(each.arm)]
    at_best = not_worse.failures([each.best for each in gated])
    has_doubt = any(each.worst is not each.best for each in gated)
    at_worst = not_worse.failures([each.worst for each in gated]) if has_doubt else at_best
    losses = {gated[index]: failure for index, failure in at_best.items()}
    may_lose = at_worst.keys() != at_best.keys()
    families = []
    for cases, group in zip(every, measured, strict=True):
        for cell in (cell for case in cases for cell in case.cells):
            cell.undecided = None
        # Variants first, since what they leave undecided is undecided for their control too.
        cells = [
            _score_arm(each, losses.get(each), may_lose=may_lose, is_pooled=len(cases) > 1)
            for each in reversed(group)
        ]
        for case in cases:
            case.outcome = _worst(cell.outcome for cell in case.cells)
        if len(cases) > 1:
            ids, outcome = [case.id for case in cases], _worst(case.outcome for case in cases)
            families.append(
                Family(id=cases[0].group, cases=ids, cells=cells[::-1], outcome=outcome)
            )
    return families


def _score_arm(measured: Bounded, loss: str | None, *, may_lose: bool, is_pooled: bool) -> Cell:
    """Gives the arm's cell, which for several cases is a pooled one."""
    arm, lift, worst, best = measured.arm, measured.lift, measured.worst, measured.best
    failure = loss or min_lift_failure(best.arm, best.lift)
    if failure and worst is not best:
        failure = f"even if the doubtful attempts went its way, {failure}"
    may_fail = min_lift_failure(worst.arm, worst.lift) or (may_lose and has_not_worse(arm))
    undecided = "the verdict" if measured.is_undecided else None
    undecided = "the gate on the lift" if may_fail and not failure else undecided
    for sample, low, high in zip(arm, worst.arm, best.arm, strict=True):
        cell = sample.cell
        _measure(cell, [sample])
        cell.fingerprint |= _as_found(sample.attempts)
        cell.lift = Bounded([sample], early_stop=False).lift if is_pooled else lift
        missed = rate_failure(high) and rate_failure(sample)
        cell.gate_failure = missed or (failure if cell.gate.on_lift else cell.gate.no_baseline)
        for side in (sample, sample.control) if undecided else ():
            if side and any(attempt.doubt for attempt in side.attempts):
                side.cell.undecided = undecided
        if cell.doubts and (cell.gate.kind in ("all", "must_fail") or rate_failure(low)):
            cell.undecided = "the gate"
        if lift and lift.is_mixed and cell.gate.on_lift:
            cell.undecided = MIXED_GATE
        cell.outcome = _outcome(sample)
        cell.undecided = None if cell.outcome == "fail" else cell.undecided
        cell.flags = list(_flags([sample]))
    if is_pooled:
        cell = _pool(arm)
        cell.lift, cell.gate_failure, cell.flags = lift, failure, list(_flags(arm))
    if any(sample.cell.lift_ungated for sample in arm):
        cell.flags.append("too little was selected to gate on the lift")
    elif lift and not failure and is_undecided(worst.arm, worst.lift or lift):
        cell.flags.append("too few attempts count to gate on the lift")
    is_suspect = lift and lift.verdict == "made it worse" and has_not_worse(arm) and not loss
    cell.runs_to_confirm = _runs_to_confirm(measured) if is_suspect else None
    return cell


def _runs_to_confirm(suspect: Measured) -> int:
    """At least twice as many, since a loss that was picked out of many looks larger than it is."""
    first = suspect.arm[0]
    runs = statistics.runs_to_settle(suspect.pairs, comparisons=first.case.comparisons)
    return max(runs or 0, 2 * first.cell.runs)


def _pool(arm: Sequence[Sample]) -> Cell:
    cells = [sample.cell for sample in arm]
    first = cells[0]
    shared = all(cell.environment == first.environment for cell in cells)
    environment = first.environment if shared else None
    pooled = first.model_copy(
        update={
            "key": f"{first.harness}/{environment or '-'}/{first.sandbox}",
            "environment": environment,
            "selected": sum(cell.selected for cell in cells),
            "partial": any(cell.partial for cell in cells),
            "differences": list(dict.fromkeys(d for cell in cells for d in cell.differences)),
            "fingerprint": {},
            "undecided": next((cell.undecided for cell in cells if cell.undecided), None),
            "outcome": _worst(cell.outcome for cell in cells),
        }
    )
    _measure(pooled, arm)
    return pooled


def _measure(cell: Cell, samples: Sequence[Sample]) -> None:
    attempts = [attempt for sample in samples for attempt in sample.attempts]
    _count(cell, attempts)
    cell.cost_usd = _cost(attempts)
    cell.other_models = other_models(attempts)
    found = tally(attempts)
    cell.counted = found.counted
    low, high = bounds(attempts)
    cell.rate_range = Interval(lo=low.rate, hi=high.rate) if cell.doubts else None
    if not found.counted:
        return
    lo, hi = statistics.wilson(found)
    cell.pass_rate, cell.interval = found.rate, Interval(lo=lo, hi=hi)
    tallies = [each for sample in samples if (each := tally(sample.attempts)).counted]
    cell.k = k = min(K, *(each.counted for each in tallies))
    cell.pass_at_k = sum(statistics.pass_at_k(each, k) or 0 for each in tallies) / len(tallies)
    cell.pass_all_k = sum(statistics.pass_all_k(each, k) or 0 for each in tallies) / len(tallies)


def _as_found(attempts: Sequence[AttemptRecord]) -> dict[str, str]:
    """The parts of a fingerprint that only an attempt can tell."""
    parts: dict[str, str] = {}
    for attempt in attempts:
        image = attempt.first_engine_image or attempt.image
        digests = {"environment": attempt.environment_digest, "image": image}
        parts |= {name: value.rpartition(":")[2][:12] for name, value in digests.items() if value}
        parts |= {"agentVersion": attempt.agent_version} if attempt.agent_version else {}
    return parts


def _count(counts: Counts, attempts: Sequence[AttemptRecord]) -> None:
    outcomes = Counter(attempt.outcome for attempt in attempts)
    counts.attempts = len(attempts)
    counts.passed, counts.fail = outcomes["pass"], outcomes["fail"]
    counts.infra_error, counts.skipped = outcomes["infra_error"], outcomes["skipped"]
    counts.doubts = dict(Counter(attempt.doubt for attempt in attempts if attempt.doubt))


def _cost(attempts: Iterable[AttemptRecord]) -> float | None:
    return total_cost(
        cost
        for attempt in attempts
        if attempt.started_at
        for cost in (attempt.cost_usd, attempt.judge_cost_usd)
    )


def _outcome(sample: Sample) -> Outcome:
    cell = sample.cell
    if cell.gate_failure or any(fails_the_run(rule(cell, a)) for a in sample.attempts):
        return "fail"
    if cell.counted and not cell.undecided:
        return "pass"
    return "infra_error" if cell.infra_error or cell.undecided == MIXED_GATE else "skipped"


def _worst(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=_WORST_FIRST.index, default="skipped")


def _flags(samples: Sequence[Sample]) -> Iterator[str]:
    """What makes a variant's lift mean less than it seems to."""
    variant = [a for sample in samples if sample.control for a in sample.attempts]
    control = [a for sample in samples if sample.control for a in sample.control.attempts]
    if tally(variant).counted and tally(control).counted:
        added = {part for a in variant for part in a.offered}
        added -= {part for a in control for part in a.offered}
        for part in sorted(added - {part for a in variant for part in a.used}):
            yield f"its {part} was never used, so the lift says little about it"
    lost = [
        sum(a.outcome == "infra_error" and not a.doubt for a in side) for side in (variant, control)
    ]
    if variant and control and lost[0] != lost[1]:
        yield (
            f"it lost {plural(lost[0], 'attempt')} to infra errors and its control {lost[1]}, "
            "which can bias the lift"
        )
