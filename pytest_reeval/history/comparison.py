"""What changed between two runs, and whether that should fail a build."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from pytest_reeval.results import statistics
from pytest_reeval.results.arms import Sample, groups, samples, tally
from pytest_reeval.results.record import Count, Recorded, Run

Status = Literal[
    "regressed", "fixed", "same", "not gated", "can't compare", "infra error", "new", "removed"
]
Verdict = Literal["fail", "infra error", "incomplete", "nothing compared", "pass"]

Key = tuple[str, str]
"""An eval's id, and a cell's key."""


class Drift(Recorded):
    part: str
    before: str
    after: str


class Change(Recorded):
    """One cell, from the base to the head."""

    eval: str
    cell: str
    status: Status
    reason: str | None = None
    fails: bool = False
    """Whether it fails the build."""

    base: Count | None
    head: Count | None
    drift: list[Drift]
    """The parts of its fingerprint that both runs know, and that differ."""


class RunComparison(Recorded):
    base: str
    head: str
    verdict: Verdict
    changes: list[Change]


def compare(base: Run, head: Run) -> RunComparison:
    before, after = _samples(base), _samples(head)
    drops = dict(_significant_drops(before, after))
    changes = [_change(key, before.get(key), after.get(key), drops) for key in after | before]
    statuses = {change.status for change in changes}
    verdicts: dict[Verdict, bool] = {
        "fail": any(change.fails for change in changes),
        "infra error": "infra error" in statuses,
        "incomplete": head.status != "complete",
        "nothing compared": not statuses & {"same", "fixed"},
        "pass": True,
    }
    verdict = next(verdict for verdict, applies in verdicts.items() if applies)
    return RunComparison(base=base.run_id, head=head.run_id, verdict=verdict, changes=changes)


def _samples(run: Run) -> dict[Key, Sample]:
    found = (sample for cases in groups(run.evals).values() for sample in samples(cases))
    return {(sample.case.id, sample.cell.key): sample for sample in found}


def _change(key: Key, old: Sample | None, new: Sample | None, drops: dict[Key, str]) -> Change:
    status, reason = _status(old, new, drops.get(key))
    fails_alone = bool(new and new.cell.outcome == "fail" and status in ("new", "can't compare"))
    if fails_alone:
        reason = f"{reason}, and it fails its gate" if reason else "it fails its gate"
    return Change(
        eval=key[0],
        cell=key[1],
        status=status,
        reason=reason,
        fails=status == "regressed" or fails_alone,
        base=_count(old),
        head=_count(new),
        drift=_drift(old, new) if old and new else [],
    )


def _status(old: Sample | None, new: Sample | None, drop: str | None) -> tuple[Status, str | None]:
    if not new:
        return "removed", None
    if new.cell.outcome == "infra_error":
        return "infra error", next((a.error.message for a in new.attempts if a.error), None)
    if not old:
        return "new", None
    if obstacle := _obstacle(old, new):
        return "can't compare", obstacle
    was_failing, is_failing = old.cell.outcome == "fail", new.cell.outcome == "fail"
    if (drop or was_failing != is_failing) and _judge_changed(old, new):
        return "can't compare", "the judge changed"
    if is_failing and not was_failing:
        errors = (attempt.error.message for attempt in new.attempts if attempt.error)
        return "regressed", new.cell.gate_failure or next(errors, None)
    if drop:
        return "regressed", drop
    if was_failing:
        return ("same", "it still fails") if is_failing else ("fixed", None)
    is_gated = new.cell.gate.kind != "none" or new.cell.gate.on_lift
    return "same" if is_gated else "not gated", None


def _obstacle(old: Sample, new: Sample) -> str | None:
    for side, sample in {"base": old, "head": new}.items():
        if sample.cell.partial:
            return f"only some of its runs were selected in the {side}"
        if sample.cell.outcome != "fail" and not sample.cell.counted:
            return f"no attempt counted in the {side}"
        # More attempts could have turned a pass into a failure, but not the other way.
        if sample.cell.outcome != "fail" and sample.was_cut_short:
            return f"it was cut short in the {side}"
    return None


def _judge_changed(old: Sample, new: Sample) -> bool:
    was_asked = any(attempt.judgements for attempt in (*old.attempts, *new.attempts))
    return was_asked and any(drift.part == "judge" for drift in _drift(old, new))


def _significant_drops(
    before: dict[Key, Sample], after: dict[Key, Sample]
) -> Iterator[tuple[Key, str]]:
    """Each cell with a `pass_rate` gate is tested alone, and together with its eval's other cases.
    The tests share one 5%, so that a large suite is no likelier to fail by chance."""
    pooled: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for key, new in after.items():
        if new.cell.gate.kind == "pass_rate" and key in before and not _obstacle(before[key], new):
            pooled[new.case.group if new.case.pool else new.case.id, key[1]].append(key)
    tests: list[Sequence[Key]] = [keys for keys in pooled.values() if len(keys) > 1]
    tests += [[key] for keys in pooled.values() for key in keys]
    for keys in tests:
        pairs = [(tally(before[key].attempts), tally(after[key].attempts)) for key in keys]
        found = statistics.compare(pairs, comparisons=len(tests))
        if found and found.verdict == "made it worse":
            where = f" over its {len(keys)} cases" * (len(keys) > 1)
            reason = f"its pass rate fell by {-100 * found.difference:.0f} points{where}"
            for key, (old, now) in zip(keys, pairs, strict=True):
                if now.passed * old.counted < old.passed * now.counted:
                    yield key, f"{reason}, which is more than noise (p = {found.p:.2g})"


def _count(sample: Sample | None) -> Count | None:
    return Count(passed=sample.cell.passed, counted=sample.cell.counted) if sample else None


def _drift(old: Sample, new: Sample) -> list[Drift]:
    before, after = old.cell.fingerprint, new.cell.fingerprint
    return [
        Drift(part=part, before=before[part], after=value)
        for part, value in after.items()
        if before.get(part, value) != value
    ]
