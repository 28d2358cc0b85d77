"""The witness of every model call: its tokens, its cost, and whose fault it was if it failed."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from pytest_reeval.egress.loose_json import dig, items, load
from pytest_reeval.egress.peers import HungUp
from pytest_reeval.egress.pricing import cost, load_prices
from pytest_reeval.egress.refusals import Reason, reason_for
from pytest_reeval.egress.replies import REPLIES
from pytest_reeval.egress.upstream import rejected_key
from pytest_reeval.egress.worst_case import WorstCase
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.models import Price, Route
from pytest_reeval.spec.usage import Purse, Usage
from pytest_reeval.spec.values import show_seconds

_ABOUT_THE_KEY = {
    400: re.compile(r"API key (not valid|expired)|incorrect API key", re.IGNORECASE),
    401: re.compile(""),
    403: re.compile(r"API[ _-]?key|credential|unregistered caller", re.IGNORECASE),
}


@dataclass
class ModelCall:
    status: int | None = None
    usage: Usage | None = None
    """Zero if the provider refused or was never reached. None if it may have counted tokens and
    did not say how many."""

    cost_usd: float | None = None
    model: str | None = None
    """The model that the provider says it served."""

    error: ReevalError | None = None
    reason: Reason = "outage"
    """What the error was about, if there was one."""

    offers_tools: bool = False
    """True of the calls that do an agent's work, and not of those for a title or a summary."""


class Reading:
    """One call, while its reply comes in."""

    def __init__(
        self, route: Route, prices: Mapping[str, Price], record: Callable[[ModelCall], None]
    ) -> None:
        self.call = ModelCall()
        self.sent = False
        """Set it once the provider has the request, which it may charge for with no reply."""

        self._route = route
        self._prices = prices
        self._record = record
        self._reply = REPLIES[route.api](streamed=False)
        self._concluded = False
        self._now = asyncio.get_running_loop().time
        self._heard_at = self._now()

    @property
    def has_begun(self) -> bool:
        """Whether the model has written anything."""
        return self._reply.progress > 0

    @property
    def tool_input(self) -> str:
        return self._reply.tool_input

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.call.status = status
        kind = next(
            (value for name, value in headers.items() if name.lower() == "content-type"), ""
        )
        streamed = not self._refused and "event-stream" in kind.lower()
        self._reply = REPLIES[self._route.api](streamed=streamed)

    def feed(self, data: bytes) -> None:
        before = self._reply.progress
        self._reply.feed(data)
        if self._reply.progress > before:
            self._heard_at = self._now()
        # An agent may report its turn as soon as it has the last event, so the call goes first.
        if self._reply.over:
            self.conclude(None)

    def conclude(self, interruption: BaseException | None) -> None:
        if self._concluded:
            return
        self._concluded = True
        reply, call = self._reply, self.call
        reply.end()
        call.model = reply.model
        call.error = self._fault(interruption)
        if self._refused or reply.error:
            call.reason = reason_for(call.status, reply.error_details or reply.text)
        if self._refused or (call.status is None and not self.sent):
            call.usage = Usage()
        elif reply.complete:
            call.usage = reply.usage
        if call.usage:
            call.cost_usd = cost(
                self._route,
                call.usage,
                self._prices,
                served=reply.model,
                extras=reply.extras,
                tier=reply.tier,
            )
        self._record(call)

    def stall(self, patience: float) -> ReevalError | None:
        """The provider's fault, if it still owes a reply and has been silent for that long."""
        silence = self._now() - self._heard_at
        if self._concluded or silence < patience:
            return None
        return self._blame(f"had sent nothing for {show_seconds(silence)} when time ran out")

    def spend(self, worst: WorstCase) -> tuple[int, float]:
        """What to charge the budget: the real usage, or else the most that it can have been."""
        if self.call.usage:
            return self.call.usage.total, self.call.cost_usd or 0
        if (so_far := self._reply.usage) and (prompt := so_far.total - so_far.output):
            worst = replace(worst, input=prompt)
        return worst.spend(self._route, self._prices)

    @property
    def _refused(self) -> bool:
        return self.call.status is not None and self.call.status >= 300

    def _fault(self, interruption: BaseException | None) -> ReevalError | None:
        reply, status = self._reply, self.call.status
        if status and self._refused:
            said = reply.error or reply.text or "(no message)"
            if status in _ABOUT_THE_KEY and _ABOUT_THE_KEY[status].search(said):
                return rejected_key(self._route, status, said)
            problem = f"answered HTTP {status}: {said}"
        elif reply.error:
            problem = f"reported an error: {reply.error}"
        elif reply.complete or isinstance(interruption, asyncio.CancelledError | HungUp):
            return None
        elif interruption:
            cause = str(interruption) or type(interruption).__name__
            problem = f"{'broke off its reply' if status else 'did not answer'}: {cause}"
        elif reply.text:
            problem = f"sent a reply that is cut short or not a model's: {reply.text}"
        else:
            problem = "ended its reply early" if status else "did not answer"
        return self._blame(problem)

    def _blame(self, problem: str) -> ReevalError:
        return ReevalError(Code.PROVIDER_FAILED, f"the provider of {self._route.model} {problem}")


class Meter:
    def __init__(self, purse: Purse | None = None, prices: Mapping[str, Price] = {}) -> None:
        """`prices` are by model name, and win over the price list."""
        self._purse = purse
        self._prices = prices
        self.calls: list[ModelCall] = []
        self._latest: Reading | None = None
        """The newest of the calls that do an agent's work, or else the newest of any."""

    @property
    def last_tool_input(self) -> str:
        return self._latest.tool_input if self._latest else ""

    def stall(self, patience: float) -> ReevalError | None:
        """The fault of a provider that keeps the agent waiting: for so long, or from the start."""
        if not (latest := self._latest):
            return None
        has_answered = latest.has_begun or any(call.status for call in self.calls)
        return latest.stall(patience if has_answered else 0)

    @asynccontextmanager
    async def request(
        self, route: Route, body: bytes, then: Callable[[ModelCall], None] = lambda call: None
    ) -> AsyncIterator[Reading]:
        """Wait for room in the budget, then account for the call, however the block ends.

        An exception in the block is the provider's fault, unless it is a cancellation.
        `then` is given the call as soon as its outcome is known.
        """

        def record(call: ModelCall) -> None:
            self.calls.append(call)
            then(call)

        await load_prices(route, self._prices)
        request = load(body)
        offers_tools = _offers_tools(request)
        worst = WorstCase.of(body, request)
        del request
        if self._purse is not None:
            ticket = await self._purse.reserve(*worst.spend(route, self._prices))
        reading = Reading(route, self._prices, record)
        reading.call.offers_tools = offers_tools
        if offers_tools or not (self._latest and self._latest.call.offers_tools):
            self._latest = reading
        try:
            yield reading
        except BaseException as interruption:
            reading.conclude(interruption)
            raise
        else:
            reading.conclude(None)
        finally:
            if self._purse is not None:
                await asyncio.shield(self._purse.settle(ticket, *reading.spend(worst)))


def _offers_tools(request: object) -> bool:
    if dig(request, "tool_choice", "name"):
        return False  # A tool that must be called is only a form to fill in, as for a title.
    # In its code mode, Codex lists them in an item of the input.
    return any(dig(part, "tools") for part in (request, *items(request, "input")))
