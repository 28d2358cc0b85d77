"""Everything in a record that follows from its attempts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_reeval.results import statistics
from pytest_reeval.results.arms import Sample, arms, groups, tally
from pytest_reeval.results.gates import (
    fails_the_run,
    is_undecided,
    lift_failure,
    rate_failure,
    rule,
)
from pytest_reeval.results.lift import measure_lift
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
from pytest_reeval.spec.text import plural
from pytest_reeval.spec.usage import total_cost

K = 3
"""The k of pass@k and pass^k."""

_WORST_FIRST: Sequence[Outcome] = ("fail", "infra_error", "pass", "skipped")


def score_run(run: Run) -> None:
    families = [score(cases, early_stop=run.early_stop) for cases in groups(run.evals).values()]
    run.families = [family for family in families if family]
    attempts = list(run.attempts)
    # The agents of a regrade were paid for by the run that it grades again.
    paid = [a.model_copy(update={"cost_usd": 0}) for a in attempts] if run.regrade_of else attempts
    run.summary = Summary(evals=len(run.evals), cost_usd=_cost(paid))
    _count(run.summary, attempts)


def score(cases: Sequence[Eval], *, early_stop: bool) -> Family | None:
    """Fill in the cells of evals that are scored together. Several cases make a family."""
    pooled = []
    for arm in arms(cases):
        lift = measure_lift(arm, early_stop=early_stop)
        failure = lift_failure(arm, lift)
        for sample in arm:
            cell = sample.cell
            _measure(cell, [sample])
            cell.fingerprint |= _as_found(sample.attempts)
            cell.lift = lift if len(cases) == 1 else measure_lift([sample])
            cell.gate_failure = rate_failure(sample) or (
                failure if cell.gate.on_lift else cell.gate.no_baseline
            )
            cell.outcome = _outcome(sample)
            cell.flags = list(_flags([sample]))
        if len(cases) > 1:
            cell = _pool(arm)
            cell.lift, cell.gate_failure, cell.flags = lift, failure, list(_flags(arm))
            pooled.append(cell)
        if any(sample.cell.lift_ungated for sample in arm):
            cell.flags.append("too little was selected to gate on the lift")
        elif lift and not failure and is_undecided(arm, lift):
            cell.flags.append("too few attempts count to gate on the lift")
    for case in cases:
        case.outcome = _worst(cell.outcome for cell in case.cells)
    if len(cases) == 1:
        return None
    outcome = _worst(case.outcome for case in cases)
    return Family(id=cases[0].group, cases=[c.id for c in cases], cells=pooled, outcome=outcome)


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
            "outcome": _worst(cell.outcome for cell in cells),
        }
    )
    _measure(pooled, arm)
    return pooled


def _measure(cell: Cell, samples: Sequence[Sample]) -> None:
    attempts = [attempt for sample in samples for attempt in sample.attempts]
    _count(cell, attempts)
    cell.cost_usd = _cost(attempts)
    found = tally(attempts)
    cell.counted = found.counted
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
    return "pass" if cell.counted else "infra_error" if cell.infra_error else "skipped"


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
    lost = [sum(a.outcome == "infra_error" for a in side) for side in (variant, control)]
    if variant and control and lost[0] != lost[1]:
        yield (
            f"it lost {plural(lost[0], 'attempt')} to infra errors and its control {lost[1]}, "
            "which can bias the lift"
        )
