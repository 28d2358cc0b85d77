"""What can be checked of the selected attempts without a key, an engine or a network."""

from __future__ import annotations

from collections.abc import Collection

from pytest_reeval.harness.base import Harness
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.plan.needs import check_needs
from pytest_reeval.plan.overrides import refuse_unread
from pytest_reeval.plan.project import Project, in_ci
from pytest_reeval.plan.redefined import redefined
from pytest_reeval.plan.slots import EvalPlan, Slot
from pytest_reeval.spec.errors import Code, ReevalError, within


def distinct_cells(slots: Collection[Slot]) -> dict[CellPlan, EvalPlan]:
    """Each cell, with one of the cases that share it."""
    return {slot.cell: slot.eval for slot in slots if slot.cell}


def require_isolation(project: Project, agent: Harness, cell: CellPlan, where: str) -> None:
    if agent.real and not cell.sandbox.isolated and not project.flags.allow_unsandboxed:
        raise ReevalError(
            Code.UNSUPPORTED,
            f"{where} would run {agent.name} on the {cell.sandbox.name} sandbox, which "
            "is this machine with no isolation. Use docker(), or pass "
            "--reeval-allow-unsandboxed, or set REEVAL_ALLOW_UNSANDBOXED=1 in the shell.",
        )


def vet(project: Project, slots: Collection[Slot]) -> list[str]:
    """Refuse what cannot work, and return the notes on what can."""
    notes: list[str] = []
    cells = distinct_cells(slots)
    refuse_unread(project.flags, cells)
    _refuse_redefined(project, slots)
    for cell, case in cells.items():
        where = case.plan.where
        if cell.options.only and in_ci(project.variables):
            message = f"only in {where} is not allowed in CI, where it would hide the other evals."
            raise ReevalError(Code.BAD_EVAL, f"{message} Remove it.")
        for agent in cell.agents:
            require_isolation(project, agent, cell, where)
            if agent.real and not cell.sandbox.isolated:
                notes.append(f"{agent.name} runs on this machine, with no isolation")
        check_needs(case.needs, cell, where)
        with within(where):
            notes += [*(f"{where}: {note}" for note in case.plan.notes), *cell.recipe.check()]
    limit = project.budget.attempts
    if limit and len(slots) > limit and not project.flags.force:
        profile = f" (profile {project.profile_name})" if project.profile_name else ""
        raise ReevalError(
            Code.OVER_BUDGET,
            f"this run plans {len(slots)} attempts, over budget.attempts {limit}{profile}. Narrow "
            "it with -m, -k or --reeval-runs, or raise the budget. --reeval-force runs it anyway.",
        )
    return list(dict.fromkeys(notes))


def _refuse_redefined(project: Project, slots: Collection[Slot]) -> None:
    selected = {slot.eval.plan.where.partition("[")[0] for slot in slots}
    for path in project.eval_files:
        for name, first, second in redefined(path):
            if (where := f"{project.relative(path)}::{name}") in selected:
                raise ReevalError(
                    Code.BAD_EVAL,
                    f"{where} is declared twice, at lines {first} and {second}, so the first "
                    "would never run. Rename one.",
                )
