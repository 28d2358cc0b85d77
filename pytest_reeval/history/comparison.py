"""What changed between two runs, and whether that should fail a build."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_reeval.results import statistics
from pytest_reeval.results.arms import Sample, groups, is_mixed, other_models, samples, tally
from pytest_reeval.results.gates import MIXED_GATE
from pytest_reeval.results.record import Count, Recorded, Run
from pytest_reeval.results.scoring import score_run
from pytest_reeval.results.versions import changed_parts

Status = Literal[
    "regressed",
    "fixed",
    "same",
    "not gated",
    "can't compare",
    "undecided",
    "infra error",
    "new",
    "removed",
    "not run",
]
Verdict = Literal["fail", "infra error", "incomplete", "nothing compared", "pass"]

_MIXED = "the two runs were not answered by one model"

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

    base_run: str | None
    base: Count | None
    head: Count | None
    base_doubts: dict[str, int]
    head_doubts: dict[str, int]
    """How many attempts are doubtful, by what happened to them. The counts leave them out."""

    base_other_models: dict[str, int]
    head_other_models: dict[str, int]
    """In how many attempts each model stood in for the one that was asked for."""

    drift: list[Drift]
    """The parts of its fingerprint that both runs know, and that differ."""


class RunComparison(Recorded):
    base: str
    """The nearest one. A cell that it did not measure may have another, as its `base_run` says."""

    head: str
    verdict: Verdict
    changes: list[Change]


class _Finding(NamedTuple):
    status: Status
    reason: str | None = None
    fails: bool = False


def compare(
    base: Run, head: Run, further: Sequence[Run] = (), root: Path = Path()
) -> RunComparison:
    """A cell that `base` did not measure has the first of the `further` runs that did as its base.
    `root` is the project's folder, which shows whether an eval's file is gone."""
    before, after = _samples(base), _samples(head)
    sources = dict.fromkeys(before, base)
    for run in further:
        for key, sample in _samples(run).items():
            if key not in before or (is_measured(sample) and not is_measured(before[key])):
                before[key], sources[key] = sample, run
    runs = [base, *further]
    best = worst = _findings(runs, sources, head, in_favour=True)
    if any(attempt.doubt for run in (*runs, head) for attempt in run.attempts):
        worst = _findings(runs, sources, head, in_favour=False)
    findings = {key: _both_ways(best[key], worst[key]) for key in after}
    for run in runs:
        absent = [key for key in before if key not in after and sources[key] is run]
        findings |= _why_absent(absent, run, head, root)
    changes = [
        _change(key, finding, before.get(key), after.get(key), sources.get(key))
        for key, finding in findings.items()
    ]
    statuses = {change.status for change in changes}
    verdicts: dict[Verdict, bool] = {
        "fail": any(change.fails for change in changes),
        "infra error": bool(statuses & {"infra error", "undecided"}),
        "incomplete": head.status != "complete",
        "nothing compared": not statuses & {"same", "fixed"},
        "pass": True,
    }
    verdict = next(verdict for verdict, applies in verdicts.items() if applies)
    return RunComparison(base=base.run_id, head=head.run_id, verdict=verdict, changes=changes)


def is_measured(sample: Sample) -> bool:
    """Whether a cell was run in full, under its own gate, and says something of the agent."""
    if sample.cell.partial or sample.cell.lift_ungated or is_mixed(sample.attempts):
        return False
    return any(attempt.counted or attempt.doubt for attempt in sample.attempts)


def _samples(run: Run) -> dict[Key, Sample]:
    found = (sample for cases in groups(run.evals).values() for sample in samples(cases))
    return {(sample.case.id, sample.cell.key): sample for sample in found}


def _findings(
    bases: Sequence[Run], sources: dict[Key, Run], head: Run, *, in_favour: bool
) -> dict[Key, _Finding]:
    """Of the head's cells, with each doubtful attempt counted in the head's favour or against."""
    by_run = {run.run_id: _samples(_without_doubt(run, in_favour=not in_favour)) for run in bases}
    before = {key: by_run[run.run_id][key] for key, run in sources.items()}
    after = _samples(_without_doubt(head, in_favour=in_favour))
    drops = dict(_significant_drops(before, after))
    return {key: _finding(before.get(key), new, drops.get(key)) for key, new in after.items()}


def _without_doubt(run: Run, *, in_favour: bool) -> Run:
    """The run as it is scored if its doubtful attempts all went the way that its gates want, or
    all went the other way. A gate wants a control and a canary to fail."""
    if not any(attempt.doubt for attempt in run.attempts):
        return run
    run = run.model_copy(deep=True)
    for sample in _samples(run).values():
        wants_a_pass = sample.cell.role != "control" and sample.cell.gate.kind != "must_fail"
        for attempt in (each for each in sample.attempts if each.doubt):
            attempt.outcome, attempt.error = "pass" if wants_a_pass == in_favour else "fail", None
    score_run(run)
    return run


def _both_ways(best: _Finding, worst: _Finding) -> _Finding:
    if best.fails != worst.fails:
        return _Finding("undecided", "whether it fails the build depends on the doubtful attempts")
    if best.fails or best == worst:
        return best
    return _Finding(worst.status, worst.reason if worst.status != "same" else None)


def _why_absent(keys: Sequence[Key], base: Run, head: Run, root: Path) -> dict[Key, _Finding]:
    """A cell was removed only if that is certain. Otherwise it was not run."""
    files = {id: file for file, evals in base.collected.items() for id in evals}
    cells = {id: keys for evals in head.collected.values() for id, keys in evals.items()}

    def is_removed(id: str, cell: str) -> bool:
        if id in cells:
            # A profile or a flag can choose other cells, and a skipped eval has none.
            is_planned_alike = (base.profile, base.flags) == (head.profile, head.flags)
            return is_planned_alike and bool(cells[id]) and cell not in cells[id]
        file = files.get(id) or id.partition("::")[0]
        is_known = id in files or "::" in id
        return is_known and (file in head.collected or not os.path.lexists(root / file))

    return {key: _Finding("removed" if is_removed(*key) else "not run") for key in keys}


def _change(
    key: Key, finding: _Finding, old: Sample | None, new: Sample | None, base: Run | None
) -> Change:
    return Change(
        eval=key[0],
        cell=key[1],
        **finding._asdict(),
        base_run=base.run_id if base else None,
        base=_count(old),
        head=_count(new),
        base_doubts=_doubts(old),
        head_doubts=_doubts(new),
        base_other_models=other_models(old.attempts if old else ()),
        head_other_models=other_models(new.attempts if new else ()),
        drift=_drift(old, new) if old and new else [],
    )


def _finding(old: Sample | None, new: Sample, drop: str | None) -> _Finding:
    status, reason = _status(old, new, drop)
    if new.cell.outcome == "fail" and status in ("new", "can't compare"):
        reason = f"{reason}, and it fails its gate" if reason else "it fails its gate"
        return _Finding(status, reason, fails=True)
    return _Finding(status, reason, fails=status == "regressed")


def _status(old: Sample | None, new: Sample, drop: str | None) -> tuple[Status, str | None]:
    is_gated = new.cell.gate.kind != "none" or new.cell.gate.on_lift
    if new.cell.undecided == MIXED_GATE:
        return "undecided", "its arms were not answered by one model"
    if new.cell.outcome == "infra_error":
        return "infra error", next((a.error.message for a in new.attempts if a.error), None)
    if not old:
        return "new", None
    if is_gated and new.cell.other_models and is_mixed(old.attempts, new.attempts):
        return "undecided", _MIXED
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
    return _MIXED if is_mixed(old.attempts, new.attempts) else None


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


def _doubts(sample: Sample | None) -> dict[str, int]:
    return Counter(each.doubt for each in sample.attempts if each.doubt) if sample else {}


def _drift(old: Sample, new: Sample) -> list[Drift]:
    before, after = old.cell.fingerprint, new.cell.fingerprint
    parts = changed_parts(before, after)
    return [Drift(part=part, before=before[part], after=after[part]) for part in parts]
