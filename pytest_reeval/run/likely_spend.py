"""What an agent is likely to take of the budget, going only by its model's price."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.budget import AMPLE_OUTPUT_TOKENS, MIN_OUTPUT_TOKENS, Spend
from pytest_reeval.models.prices import cost
from pytest_reeval.models.subscriptions import takes_output_limit
from pytest_reeval.models.worst_case import UNSTATED_OUTPUT_TOKENS
from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.spec.models import Price, Route

FIRST_PROMPT_TOKENS = {
    "model": 3_000,
    "pi": 8_000,
    "goose": 20_000,
    "opencode": 32_000,
    "codex": 36_000,
}
"""The tokens that are reserved for the input of an agent's first request, by the agent's kind."""

OTHER_FIRST_PROMPT_TOKENS = 55_000
"""The same for all other agents, which come close to this figure."""

BYTES_PER_TOKEN = 4

REQUESTS_PER_ATTEMPT, ADDED_TOKENS, REPLY_TOKENS = 20, 2_000, 500
"""A modest task: its requests, and what each of them adds to the prompt and gets as a reply."""


class LikelySpend(NamedTuple):
    least_request: Spend
    """What the agent's first request reserves at the lowest output limit."""

    request: Spend
    """What that request reserves when the attempt runs beside others."""

    attempt: Spend

    is_notional: bool
    """Whether a subscription covers the agent, so that the dollars are not charged."""


def likely_spends(
    attempts: Iterable[PlannedAttempt], prices: Mapping[str, Price]
) -> dict[tuple[str, str], LikelySpend]:
    """Return the likely spend of each metered agent, by the eval's id and the cell's key."""
    known: dict[tuple[str, Route], LikelySpend] = {}
    found = {}
    for planned in attempts:
        if planned.cell and (route := _metered(planned.cell)):
            if (key := (planned.cell.harness.kind, route)) not in known:
                known[key] = _likely(
                    FIRST_PROMPT_TOKENS.get(key[0], OTHER_FIRST_PROMPT_TOKENS), route, prices
                )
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

    attempt, cached, added = Spend(), 0, prompt // BYTES_PER_TOKEN
    # Each request is priced alone, since some models cost more once the prompt is long.
    for _ in range(REQUESTS_PER_ATTEMPT):
        attempt = attempt.plus(spend(Usage(input=added, cache_read=cached, output=REPLY_TOKENS)))
        cached, added = cached + added, ADDED_TOKENS
    least, ample = MIN_OUTPUT_TOKENS, AMPLE_OUTPUT_TOKENS
    if not takes_output_limit(route):
        least = ample = UNSTATED_OUTPUT_TOKENS
    return LikelySpend(reserved(least), reserved(ample), attempt, route.is_login)
