"""What a dry run prints: the plan and, from earlier runs, its likely time and cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from pytest_reeval.history.stored import recent_runs
from pytest_reeval.results.arms import arms, groups
from pytest_reeval.results.record import AttemptRecord, Cell, Eval, Run
from pytest_reeval.results.remarks import Remark
from pytest_reeval.results.render import MOST_IN_FULL, Line, Page
from pytest_reeval.results.store import Store
from pytest_reeval.run.brief import Brief
from pytest_reeval.spec.text import dollars, plural
from pytest_reeval.spec.values import show_seconds

HISTORY = 30
"""How many of the newest runs an estimate draws on."""

Planned = Mapping[tuple[str, str], int]
"""How many attempts will be made, by the eval's id and the cell's key."""


class Typical(NamedTuple):
    seconds: float
    usd: float | None


def describe_plan(
    brief: Brief, store: Store, width: int = 80, *, in_full: bool = False
) -> Iterator[Line]:
    page, every = Page(width, in_full), groups(brief.evals)
    planned = Counter(slot[:2] for id, slot in brief.slots.items() if id not in brief.skipped)
    if len(every) <= MOST_IN_FULL or in_full:
        for cases in every.values():
            yield from _describe_eval(cases, planned, page)
    else:
        files: Counter[str] = Counter()
        for (id, _), count in planned.items():
            files[id.partition("::")[0]] += count
        for file, count in files.items():
            yield from page.spread(file, plural(count, "attempt"), "plain")
    yield "", "plain"
    profile = f", profile {brief.profile}" if brief.profile else ""
    limits = [f"{dollars(brief.usd)} on models with a known price"]
    limits += [plural(brief.tokens, "token")] if brief.tokens else []
    limits += [show_seconds(brief.duration)] if brief.duration else []
    for remark in (
        *(Remark(f"note: {note}", "warning") for note in brief.notes),
        Remark(f"{plural(len(every), 'eval')}, {plural(planned.total(), 'attempt')}{profile}"),
        Remark("Budget", items=limits),
        *_estimate(brief, planned, store),
        Remark("This was a dry run: nothing ran."),
    ):
        yield from page.remark(remark)


def _describe_eval(cases: Sequence[Eval], planned: Planned, page: Page) -> Iterator[Line]:
    title = f"{cases[0].group} ({len(cases):,} cases)" if len(cases) > 1 else cases[0].id
    counts = [
        (arm, count)
        for arm in arms(cases)
        if (count := sum(planned.get((each.case.id, each.cell.key), 0) for each in arm))
    ]
    total = sum(count for _, count in counts)
    yield from page.spread(title, plural(total, "attempt") if total else "skipped", "plain")
    for arm, count in counts:
        cell = arm[0].cell
        is_shared = all(each.cell.key == cell.key for each in arm)
        facts = ", ".join(filter(None, [cell.role, *_demands(cell)]))
        text = f"{count:,} x {cell.key if is_shared else cell.harness}" + f": {facts}" * bool(facts)
        details = [Remark("differs by", items=cell.differences)] if cell.differences else []
        yield from page.remark(Remark(text, details=details), "  ")


def _demands(cell: Cell) -> Iterator[str]:
    gate = cell.gate
    if gate.pass_rate:
        yield f"needs {gate.pass_rate * 100:g}%"
    if gate.not_worse:
        yield "must not be worse"
    if gate.min_lift is not None:
        yield f"needs a lift of {gate.min_lift * 100:+g} points"


def _estimate(brief: Brief, planned: Planned, store: Store) -> Iterator[Remark]:
    """From each cell's own attempts, or else from its harness's."""
    if brief.regrade_of:
        yield Remark("No agent would be called: only the checks and judges run again.")
        return
    typical = _history(recent_runs(store, store.root / brief.history, HISTORY))
    known = [
        (cell.harness, count, found)
        for case in (brief.evals if typical else ())
        for cell in case.cells
        if (count := planned.get((case.id, cell.key)))
        and (found := typical.get((case.id, cell.key)) or typical.get((cell.harness,)))
    ]
    if not known:
        yield Remark("No estimate of time or cost: these harnesses have not run here yet.")
        return
    work: dict[str, float] = defaultdict(float)
    for harness, count, found in known:
        work[harness] += count * found.seconds
    seconds = max(
        sum(work.values()) / brief.concurrency,
        *(work[harness] / limit for harness, limit in brief.max_concurrent.items()),
        max(found.seconds for _, _, found in known),
    )
    usd = sum(count * (found.usd or 0) for _, count, found in known)
    cost = dollars(usd)
    if any(found.usd is None for _, _, found in known):
        cost = f"at least {cost}" if usd else "an unknown cost"
    line = f"Likely {show_seconds(seconds)} at concurrency {brief.concurrency}, and {cost}"
    unknown = sum(planned.values()) - sum(count for _, count, _ in known)
    yield Remark(line + f", plus {plural(unknown, 'attempt')} with no history" * (unknown > 0))
    if usd > brief.usd or seconds > (brief.duration or seconds):
        yield Remark("That is over the budget, which would stop the run early.", "warning")


def _history(runs: Iterable[Run]) -> dict[tuple[str, ...], Typical]:
    past: dict[tuple[str, ...], list[AttemptRecord]] = defaultdict(list)
    for run in (run for run in runs if not run.regrade_of):
        for case in run.evals:
            harnesses = {cell.key: cell.harness for cell in case.cells}
            for attempt in filter(lambda attempt: attempt.counted, case.attempts):
                past[case.id, attempt.cell].append(attempt)
                past[harnesses[attempt.cell],].append(attempt)
    return {key: _typical(attempts) for key, attempts in past.items()}


def _typical(attempts: Sequence[AttemptRecord]) -> Typical:
    """Means, since the rare long attempt is paid for too."""
    costs = [a.cost_usd + (a.judge_cost_usd or 0) for a in attempts if a.cost_usd is not None]
    seconds = fmean((attempt.duration_ms or 0) / 1000 for attempt in attempts)
    return Typical(seconds, fmean(costs) if costs else None)
