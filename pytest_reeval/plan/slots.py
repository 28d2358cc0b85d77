"""The attempts that a run will make, and the outline that its record starts from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.plan.cells import CasePlan, CellPlan
from pytest_reeval.plan.needs import Need
from pytest_reeval.plan.project import Project
from pytest_reeval.results.gates import runs_needed
from pytest_reeval.results.record import PROOFS, Eval
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import plural

NO_CELL = "-"

Key = tuple[str, str, int]
"""An attempt in any run: its eval's id, its cell's key, and its number."""


@dataclass(frozen=True, eq=False, slots=True)
class EvalPlan:
    """One case of one eval."""

    project: Project
    group: str
    case: str | None
    plan: CasePlan
    tags: tuple[str, ...]
    folder: Path
    needs: frozenset[Need]

    @property
    def id(self) -> str:
        return f"{self.group}[{self.case}]" if self.case else self.group

    def as_case(self, case: str | None) -> EvalPlan:
        """For another case with the same markers."""
        return EvalPlan(
            self.project, self.group, case, self.plan, self.tags, self.folder, self.needs
        )

    def slots(self) -> Iterator[Slot]:
        if not self.plan.cells:
            yield Slot(self, None, 1)
        for cell in self.plan.cells:
            yield from (Slot(self, cell, n) for n in range(1, cell.options.runs + 1))


@dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """One attempt to be made. An eval that the plan skips has a single one, with no cell."""

    eval: EvalPlan
    cell: CellPlan | None
    n: int

    def __repr__(self) -> str:
        return f"{self.cell.label}-run{self.n}" if self.cell else "skipped"

    @property
    def key(self) -> Key:
        return self.eval.id, self.cell.key if self.cell else NO_CELL, self.n

    @property
    def costs_money(self) -> bool:
        if self.cell is None:
            return False
        askers = (*self.eval.plan.questions, self.eval.project.analysis)
        asks_a_model = "own judge" in self.eval.needs or any(
            each and isinstance(each.model, str) for each in askers
        )
        is_real = any(agent.real for agent in self.cell.agents)
        return is_real or self.cell.judge_route is not None or asks_a_model


def check_gates(cases: Sequence[EvalPlan]) -> None:
    """Refuse a gate on the lift that the runs of an eval's cases could never decide."""
    plans = Counter(case.plan for case in cases)
    pooled: Counter[tuple[str, str]] = Counter()
    for plan, count in plans.items():
        for cell in plan.cells if plan.options.pool else ():
            pooled[cell.harness.name, cell.environment.name] += count
    for plan in plans:
        for cell in filter(lambda cell: cell.gate.on_lift, plan.cells):
            count = pooled[cell.harness.name, cell.environment.name] if plan.options.pool else 1
            gate, runs = cell.gate, cell.options.runs
            needed = runs_needed(gate, count, plan.comparisons)
            if needed is None:
                problem = "can never be shown, as no interval's lower end reaches 1. Lower it."
            elif needed > runs:
                problem = (
                    f"could never be decided by {plural(runs, 'run')} of each arm. "
                    f"It needs at least {needed}: {_more_runs(cases[0].project, runs, needed)}."
                )
            else:
                continue
            named = 'gate="not_worse"' if gate.min_lift is None else f"min_lift={gate.min_lift:g}"
            subject = f"compare's {named} in {plan.where}"
            if (delta := cases[0].project.flags.min_delta) is not None and delta == gate.min_lift:
                subject = f"--reeval-min-delta={delta:g} on {cases[0].group}"
            raise ReevalError(Code.BAD_COMPARE, f"{subject} {problem}")


def _more_runs(project: Project, runs: int, needed: int) -> str:
    if project.flags.runs or project.flags.min_delta is not None:
        return f"pass --reeval-runs={needed}"
    if project.profile.limit.runs == runs:
        return (
            f"the profile {project.profile_name} limits runs, "
            f'so set reeval(runs={needed}, pin=["runs"])'
        )
    return f"set reeval(runs={needed}), or add cases"


def outline(slots: Mapping[str, Slot]) -> list[Eval]:
    """The selected evals and cells, with no attempts yet."""
    selected: dict[EvalPlan, dict[CellPlan | None, list[int]]] = defaultdict(dict)
    for slot in slots.values():
        selected[slot.eval].setdefault(slot.cell, []).append(slot.n)
    ids = Counter(each.id for each in selected)
    if twice := next((id for id, count in ids.items() if count > 1), None):
        raise ReevalError(Code.BAD_EVAL, f'two evals have the id "{twice}". Give each its own.')
    return [
        Eval(
            id=each.id,
            group=each.group,
            case=each.case,
            pool=each.plan.options.pool and each.project.profile_name not in PROOFS,
            tags=list(each.tags),
            comparisons=each.plan.comparisons,
            cells=[cell.outline(runs[cell]) for cell in each.plan.cells if cell in runs],
        )
        for each, runs in selected.items()
    ]
