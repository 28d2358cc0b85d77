"""What a dry run prints: the plan and, from earlier runs, its likely time and cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from pytest_reeval.results.arms import arms, groups
from pytest_reeval.results.record import AttemptRecord, Cell
from pytest_reeval.results.render import Line
from pytest_reeval.results.store import Store
from pytest_reeval.run.brief import Brief
from pytest_reeval.spec.text import dollars, plural, printable
from pytest_reeval.spec.values import show_seconds

HISTORY = 30


def describe_plan(brief: Brief, store: Store) -> Iterator[Line]:
    for name, cases in groups(brief.evals).items():
        title = f"{name} ({len(cases)} cases)" if len(cases) > 1 else cases[0].id
        yield printable(title) + " (skipped)" * (not cases[0].cells), "plain"
        for arm in arms(cases):
            cell, count = arm[0].cell, sum(sample.cell.selected for sample in arm)
            role = f", {cell.role}" if cell.role else ""
            yield f"  {cell.key}: {plural(count, 'attempt')}{role}", "plain"
            if cell.differences:
                yield printable(f"    differs by: {', '.join(cell.differences)}"), "plain"
    yield "", "plain"
    yield from ((printable(f"note: {note}"), "warning") for note in brief.notes)
    total = sum(cell.selected for case in brief.evals for cell in case.cells)
    profile = f", profile {brief.profile}" if brief.profile else ""
    yield f"{plural(len(brief.evals), 'eval')}, {plural(total, 'attempt')}{profile}", "plain"
    yield _estimate(brief, store, total), "plain"
    yield f"Dry run: nothing ran. The budget caps priced models at {dollars(brief.usd)}.", "plain"


def _estimate(brief: Brief, store: Store, total: int) -> str:
    """From each cell's own attempts, or else from its harness's."""
    past: dict[tuple[str, ...], list[AttemptRecord]] = defaultdict(list)
    for run in store.recent_runs(HISTORY):
        for case in run.evals:
            harnesses = {cell.key: cell.harness for cell in case.cells}
            for attempt in filter(lambda attempt: attempt.counted, case.attempts):
                past[case.id, attempt.cell].append(attempt)
                past[harnesses[attempt.cell],].append(attempt)
    typical = {key: _typical(attempts) for key, attempts in past.items()}
    known: list[tuple[Cell, float, float | None]] = [
        (cell, *found)
        for case in brief.evals
        for cell in case.cells
        if (found := typical.get((case.id, cell.key)) or typical.get((cell.harness,)))
    ]
    if not known:
        return "No estimate of time or cost yet: these harnesses have no history here."
    work = sum(cell.selected * seconds for cell, seconds, _ in known)
    seconds = max(work / brief.concurrency, *(seconds for _, seconds, _ in known))
    cost = "an unknown cost"
    if all(usd is not None for _, _, usd in known):
        cost = dollars(sum(cell.selected * (usd or 0) for cell, _, usd in known))
    line = f"Likely {show_seconds(seconds)} at concurrency {brief.concurrency}, and {cost}"
    unknown = total - sum(cell.selected for cell, _, _ in known)
    return (
        f"{line}, from history."
        if not unknown
        else f"{line}, plus {plural(unknown, 'attempt')} with no history."
    )


def _typical(attempts: Sequence[AttemptRecord]) -> tuple[float, float | None]:
    costs = [a.cost_usd + (a.judge_cost_usd or 0) for a in attempts if a.cost_usd is not None]
    seconds = median(attempt.duration_ms or 0 for attempt in attempts) / 1000
    return seconds, sum(costs) / len(costs) if costs else None
