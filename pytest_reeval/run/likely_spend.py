"""What an agent is likely to take of the budget, going only by its model's price."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.budget import LEAST_OUTPUT, Spend
from pytest_reeval.models.prices import cost
from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.run.budget.ledger import ROOMY_OUTPUT
from pytest_reeval.spec.models import Price, Route

FIRST_PROMPTS = {"model": 3_000, "pi": 8_000, "goose": 20_000, "opencode": 32_000, "codex": 36_000}
"""The tokens that are reserved for the input of an agent's first request, by its kind."""

FIRST_PROMPT = 55_000
"""The same for the others, which all come close to it."""

BYTES_A_TOKEN = 4

REQUESTS, ADDED_EACH, OUTPUT_EACH = 20, 2_000, 500
"""A modest task: so many requests, each adding so many tokens to the prompt and writing so many."""


class LikelySpend(NamedTuple):
    least_request: Spend
    """What its first request reserves at the lowest output limit."""

    request: Spend
    """What it reserves when it runs beside others."""

    attempt: Spend


def likely_spends(
    attempts: Iterable[PlannedAttempt], prices: Mapping[str, Price]
) -> dict[tuple[str, str], LikelySpend]:
    """By the eval's id and the cell's key, for the agents that are metered."""
    known: dict[tuple[str, Route], LikelySpend] = {}
    found = {}
    for planned in attempts:
        if planned.cell and (route := _metered(planned.cell)):
            if (key := (planned.cell.harness.kind, route)) not in known:
                known[key] = _likely(FIRST_PROMPTS.get(key[0], FIRST_PROMPT), route, prices)
            found[planned.key[:2]] = known[key]
    return found


def _metered(cell: CellPlan) -> Route | None:
    return next((route for route in cell.recipe.routes if route.is_metered), None)


def _likely(prompt: int, route: Route, prices: Mapping[str, Price]) -> LikelySpend:
    def spend(usage: Usage) -> Spend:
        return Spend.of(cost(route, usage, prices), usage.total, usage.output)

    def reserved(output: int) -> Spend:
        ways = Usage(input=prompt, output=output), Usage(cache_write=prompt, output=output)
        return max(map(spend, ways))

    attempt, cached, added = Spend(), 0, prompt // BYTES_A_TOKEN
    # A request at a time, since some models are dearer past a prompt of some length.
    for _ in range(REQUESTS):
        attempt = attempt.plus(spend(Usage(input=added, cache_read=cached, output=OUTPUT_EACH)))
        cached, added = cached + added, ADDED_EACH
    return LikelySpend(reserved(LEAST_OUTPUT), reserved(ROOMY_OUTPUT), attempt)
