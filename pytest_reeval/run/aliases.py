"""Find the prices of a run's aliases, once preflight has checked all that costs nothing."""

from __future__ import annotations

import asyncio

from pytest_reeval.common.host import Host
from pytest_reeval.models.aliases import resolve_alias
from pytest_reeval.models.budget import BudgetAccount
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.prices import has_price, may_be_alias
from pytest_reeval.plan.project import Project
from pytest_reeval.run.preflight import Cells, routes_of
from pytest_reeval.spec.models import Route


def unpriced_aliases(project: Project, cells: Cells) -> list[Route]:
    """Return the routes that need a price from the start, and that only their server can give one.

    This may block while the price list loads.
    """
    checked = [r for cell, case in cells.items() if "usd" in case.needs for r in cell.recipe.routes]
    routes = routes_of(project, cells) if project.budget.usd else dict.fromkeys(checked)
    return [r for r in routes if may_be_alias(r) and not has_price(r, project.config.prices)]


async def price_aliases(
    project: Project, cells: Cells, host: Host, budget: BudgetAccount
) -> list[str]:
    """Ask what each of the `unpriced_aliases` stands for, and return a note on each.

    Every process that makes attempts calls this, since each prices its own requests.
    """
    notes = []
    for route in await asyncio.to_thread(unpriced_aliases, project, cells):
        name = await resolve_alias(route, host, Meter(budget, project.config.prices))
        notes.append(f"{route.model} is priced as {name}, which its server named in a reply.")
    return notes
