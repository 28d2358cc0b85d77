"""Refusing, before anything is spent, a check that one of a case's cells could never make."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pytest_reeval.cases.case import BUILT_IN, Case
from pytest_reeval.cases.document import Steps
from pytest_reeval.cases.uses import SERVER
from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.harness.activity import CANONICAL_TOOLS, mcp_tool
from pytest_reeval.harness.cli import CliHarness
from pytest_reeval.models.prices import has_price
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.plan.project import Project
from pytest_reeval.spec import default_models


def check_case(
    case: Case, cell: CellPlan, project: Project, subject: Callable[[Steps], str]
) -> None:
    for steps, problem in _problems(case, cell, project):
        raise ReevalError(Code.UNSUPPORTED, f"{subject(steps)} {problem}")


def _problems(case: Case, cell: CellPlan, project: Project) -> Iterator[tuple[Steps, str]]:
    harness, trajectory = cell.harness, case.trajectory
    fix = "Drop it, or use another harness."
    if case.tools and "stdio" not in harness.layout.transports:
        yield ["tools"], f"needs an MCP server, which {harness.name} cannot start. {fix}"
    for steps, name in trajectory.names():
        if problem := _unknown(name, case, cell):
            yield ["trajectory", *steps], problem
    for field, tool in (("max_calls", "*"), ("skill_triggered", "skill")):
        if getattr(trajectory, field) is not None and not harness.reports(tool):
            yield ["trajectory", field], f"checks what {harness.name} cannot report. {fix}"
    if case.judge and not cell.options.judge.model:
        line = f"judge: {{model: {default_models.JUDGE}}}"
        yield (
            ["judge"],
            f"has no model. Pass --reeval-judge-model, or put this in the config: {line}",
        )
    if case.budget.max_tokens and not harness.real and not cell.is_proof:
        yield ["budget", "max_tokens"], f"checks what {harness.name} cannot report. {fix}"
    if case.budget.max_cost_usd is not None and harness.real:
        routes = cell.recipe.routes
        if not routes or not all(has_price(route, project.config.prices) for route in routes):
            problem = f"cannot be checked, as {harness.name} has no model with a known price."
            yield ["budget", "max_cost_usd"], f"{problem} Drop it, or add to the config's prices."


def _unknown(name: str, case: Case, cell: CellPlan) -> str | None:
    harness, mocks = cell.harness, {tool.name for tool in case.tools}
    if not harness.reports("*" if name in mocks else name):
        return f'names "{name}", whose use {harness.name} cannot report. Use another harness.'
    if name not in mocks and (why := harness.why_off(name, cell.recipe.egress)):
        return f'names "{name}", but {why}. Drop it, or set egress to "proxy".'
    known = mocks | CANONICAL_TOOLS | {mcp_tool(SERVER, mock) for mock in mocks}
    known |= set(BUILT_IN if case.workspace else ())
    known |= set(harness.reader.tools if isinstance(harness, CliHarness) else ())
    servers = tuple(mcp_tool(server, "") for server in cell.environment.mcp if server != SERVER)
    if name in known or name.startswith(servers):
        return None
    if name in BUILT_IN:
        return f'names "{name}", which only a case with a workspace has. Add "workspace: {{}}".'
    # A scripted stand-in is not refused for lacking the real agent's own names.
    if cell.is_proof:
        return None
    return (
        f'names "{name}", which is no tool of the case or of {harness.name}. {suggest(name, known)}'
    )
