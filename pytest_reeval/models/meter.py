"""The model calls of one agent or judge, each paid for from the run's budget."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage, total_cost
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import merged
from pytest_reeval.models.budget import LEAST_OUTPUT, BudgetAccount, Need, Spend, Unlimited
from pytest_reeval.models.calls import MeteredCall, ModelCall
from pytest_reeval.models.loose_json import Json, dig, items, load
from pytest_reeval.models.prices import load_prices
from pytest_reeval.models.worst_case import PromptCounts, WorstCase
from pytest_reeval.network.peers import HungUp
from pytest_reeval.spec.models import Price, Route

SAFE_OUTPUT_LIMIT = 8192
"""The most to put in a request that has no limit. A higher one may be more than the model has."""

LONG_WAIT = 1.0
"""Seconds. An agent that hangs up on a request after this may have done so for the wait."""

_answering: dict[Route, set[str]] = {}
"""The models that have answered in a route's place at a higher price, as they may again."""


class Meter:
    def __init__(
        self,
        budget: BudgetAccount | None = None,
        prices: Mapping[str, Price] = {},
        *,
        attempt: str | None = None,
        is_agent: bool = False,
    ) -> None:
        """`prices` are by model name, and win over the price list."""
        self.calls: list[ModelCall] = []
        self._budget = budget or Unlimited()
        self._prices = prices
        self._attempt = attempt
        self._is_agent = is_agent
        self._counts = PromptCounts()
        self._least_output = LEAST_OUTPUT
        self._latest: MeteredCall | None = None
        """The newest of the calls that do an agent's work, or else the newest of any."""

        self._waiters = 0
        self._waiting_since = self._lost = self._lost_until = 0.0

    @property
    def cost_usd(self) -> float | None:
        """With the estimates. None if a call had no price."""
        costs = (c.estimate_usd if c.cost_usd is None else c.cost_usd for c in self.calls)
        return total_cost([0, *costs])

    @property
    def estimate_usd(self) -> float:
        return sum(call.estimate_usd or 0 for call in self.calls)

    @property
    def last_tool_input(self) -> str:
        return self._latest.tool_input if self._latest else ""

    @property
    def is_being_answered(self) -> bool:
        return bool(self._latest and self._latest.has_begun and not self._latest.is_concluded)

    @property
    def seconds_lost(self) -> float:
        """To waiting for the budget or the provider, and to tries that were made again."""
        if self._waiters:
            self._lose(self._waiting_since)
        return self._lost

    def stall(self, patience: float) -> ReevalError | None:
        """The fault of a provider that keeps the agent waiting: for so long, or from the start."""
        if not (latest := self._latest):
            return None
        has_answered = latest.has_begun or any(c.status and not c.error for c in self.calls)
        return latest.stall(patience if has_answered else 0)

    @asynccontextmanager
    async def request(
        self, route: Route, body: bytes, *, may_lower: bool = True
    ) -> AsyncIterator[MeteredCall]:
        """Wait for the provider and the budget, then account for the call, however the block ends.

        An exception in the block is the provider's fault, unless it is a cancellation.
        """
        await load_prices(route, self._prices)
        request = load(body)
        worst = self._counts.worst_case(route.model, body, request)
        # The ticket is made here so that a request can be withdrawn before its answer arrives.
        ticket, metered = secrets.randbits(62), None
        try:
            limit = await self._reserve(ticket, route, request, worst, may_lower)
            if limit < worst.output:
                lowered = merged(request, FORMATS[route.api].output_limit(request, route, limit))
                body = json.dumps(lowered, separators=(",", ":")).encode()
            metered = MeteredCall(route, self._prices, worst, limit, body, self.calls.append)
            metered.call.offers_tools = offers_tools = _offers_tools(request)
            del request
            if offers_tools or not (self._latest and self._latest.call.offers_tools):
                self._latest = metered
            yield metered
            metered.conclude(None)
        except BaseException as interruption:
            if metered:
                if metered.is_lowered and isinstance(interruption, HungUp | asyncio.CancelledError):
                    # Such a reply is kept back to its end, which the agent may not wait for.
                    self._least_output = worst.output
                metered.conclude(interruption)
            raise
        finally:
            await asyncio.shield(self._settle(ticket, metered, worst))

    async def back_off(self, refused: MeteredCall) -> bool:
        """Tell the run that a provider is busy. False if it has been waited for long enough."""
        status = refused.call.status
        why = "an error in its reply" if status == 200 else f"HTTP {status}"
        return await self._budget.back_off(_provider(refused.route), refused.asked_wait, why)

    def discard(self, metered: MeteredCall) -> None:
        """Note that a call is to be made again, and so was none of the caller's time."""
        self._lose(metered.started_at)
        if metered.was_cut_short:
            self._least_output = 2 * metered.limit

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._waiters:
            self._waiting_since = _now()
        self._waiters += 1
        try:
            yield
        finally:
            self._lose(self._waiting_since)
            self._waiters -= 1

    def _lose(self, since: float) -> None:
        """Count the time from then until now, but no moment twice."""
        self._lost += max(0, (now := _now()) - max(since, self._lost_until))
        self._lost_until = now

    async def _reserve(
        self, ticket: int, route: Route, request: Json, worst: WorstCase, may_lower: bool
    ) -> int:
        asked, prices = worst.output, self._prices
        least = min(asked, FORMATS[route.api].thinking_budget(request) + self._least_output)
        least = least if may_lower else asked
        most = worst.limit or max(least, SAFE_OUTPUT_LIMIT)
        routes = [route, *(replace(route, model=model) for model in _answering.get(route, ()))]
        dearest = (
            max(routes, key=lambda each: worst.spend(each, prices, asked)) if routes[1:] else route
        )
        prompt, whole = worst.spend(dearest, prices, 0), worst.spend(dearest, prices, asked)
        need = Need(
            provider=_provider(route),
            attempt=self._attempt,
            is_agent=self._is_agent,
            input=tuple(prompt),
            per_token=tuple(Spend().plus(whole.plus(prompt, -1), 1 / asked)),
            output=asked,
            lowered=(least, most),
        )
        started = _now()
        try:
            with self.waiting():
                return await self._budget.reserve(ticket, need)
        except asyncio.CancelledError:
            if _now() - started > LONG_WAIT:
                message = f"the agent gave up while its request to {route.model} had to wait"
                error = ReevalError(Code.PROVIDER_FAILED, message)
                call = ModelCall(usage=Usage(), cost_usd=0, error=error, reason="busy")
                call.offers_tools = _offers_tools(request)
                self.calls.append(call)
            raise

    async def _settle(self, ticket: int, metered: MeteredCall | None, worst: WorstCase) -> None:
        if not metered:
            return await self._budget.settle(ticket, tuple(Spend()))
        call, usage = metered.call, metered.call.usage or Usage()
        if (
            call.model
            and metered.spent.usd > worst.spend(metered.route, self._prices, usage.output).usd
        ):
            _answering.setdefault(metered.route, set()).add(call.model)
        if prompt := usage.total - usage.output:
            self._counts.add(metered.route.model, worst, prompt)
        answered = 0 if call.error or not call.status else max(1, usage.output)
        await self._budget.settle(ticket, tuple(metered.spent), answered)
        if call.error and call.error.code is Code.OUT_OF_CREDIT:
            await self._budget.halt(call.error.message)
        return None


def _now() -> float:
    return asyncio.get_running_loop().time()


def _provider(route: Route) -> str:
    return urlsplit(route.base_url).netloc.rpartition("@")[2]


def _offers_tools(request: object) -> bool:
    if dig(request, "tool_choice", "name"):
        return False  # A tool that must be called is only a form to fill in, as for a title.
    if dig(request, "tools") in ([{"googleSearch": {}}], [{"urlContext": {}}]):
        return False  # Gemini's web tools make requests of their own, on another model.
    # In its code mode, Codex lists them in an item of the input.
    return any(dig(part, "tools") for part in (request, *items(request, "input")))
