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


async def price_aliases(
    project: Project, cells: Cells, host: Host, budget: BudgetAccount
) -> list[str]:
    """Resolve each alias that must have a price from the start, and return a note on each.

    Every process that makes attempts calls this, since each prices its own requests.
    """
    notes, prices = [], project.config.prices
    checked = [r for cell, case in cells.items() if "usd" in case.needs for r in cell.recipe.routes]
    for route in filter(may_be_alias, routes_of(project, cells) if project.budget.usd else checked):
        if not await asyncio.to_thread(has_price, route, prices):
            name = await resolve_alias(route, host, Meter(budget, prices))
            notes.append(f"{route.model} is priced as {name}, which its server named in a reply.")
    return notes
