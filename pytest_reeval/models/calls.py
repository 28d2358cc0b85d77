"""One model call: its tokens, its cost, and whose fault it was if it failed."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage, total_cost
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.reader import Charge
from pytest_reeval.models.backoff import asked_wait
from pytest_reeval.models.budget import Spend
from pytest_reeval.models.keys import rejected_key
from pytest_reeval.models.prices import cost
from pytest_reeval.models.refusals import Reason, reason_for
from pytest_reeval.models.worst_case import WorstCase
from pytest_reeval.network.peers import HungUp
from pytest_reeval.spec.models import Price, Route
from pytest_reeval.spec.values import show_seconds

FASTEST_OUTPUT = 1000
"""Tokens a second, for what a reply that was cut off can have come to."""

LONGEST_ASKED_WAIT = 600
"""Seconds. A provider that asks for more has no quota left, and is not just busy."""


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

    estimate_usd: float | None = None
    """In place of a cost, for a reply that never said what it used: the most that it can be."""

    asked: str | None = None
    """The model that the request names."""

    model: str | None = None
    """The model that the provider says it served. After a fallback, that is the last one."""

    error: ReevalError | None = None
    reason: Reason = "outage"
    """What the error was about, if there was one."""

    offers_tools: bool = False
    """True of the calls that do an agent's work, and not of those for a title or a summary."""

    @property
    def was_too_large(self) -> bool:
        """For the model, or for a proxy before it."""
        return self.reason == "context" or self.status == 413


class MeteredCall:
    """One call, while its reply comes in."""

    def __init__(
        self,
        route: Route,
        prices: Mapping[str, Price],
        worst: WorstCase,
        limit: int,
        body: bytes,
        record: Callable[[ModelCall], None],
    ) -> None:
        """`limit` is on the output, and `body` has it if the budget made it lower."""
        self.route = route
        self.limit = limit
        self.body = body
        self.call = ModelCall(asked=route.model)
        self.sent = False
        """Set it once the provider has the request, which it may charge for with no reply."""

        self.spent = Spend()
        """What to charge the budget: the real usage, or else the most that it can have been."""

        self.asked_wait = 0.0
        self.is_concluded = False
        self.is_lowered = limit < worst.output
        self._prices = prices
        self._worst = worst
        self._record = record
        self._reply = FORMATS[route.api].reader(streamed=False)
        self._is_streamed = False
        self._headers: Mapping[str, str] = {}
        self._now = asyncio.get_running_loop().time
        self.started_at = self._heard_at = self._now()

    @property
    def has_begun(self) -> bool:
        """Whether the model has written anything."""
        return self._reply.progress > 0

    @property
    def can_be_streamed(self) -> bool:
        """Whether nothing so far says that the request may have to be sent again."""
        return self._is_streamed and not self.is_lowered and not self._reply.error

    @property
    def was_cut_short(self) -> bool:
        """Whether it ended at the budget's limit, and not at one of the model's own."""
        usage = self.call.usage
        if not self.is_lowered or not usage:
            return self.is_lowered and self._reply.reached_limit
        # Some servers say of any reply that it is complete, so the count is looked at too.
        is_near = usage.output > self.limit / 2
        return usage.output == self.limit or (self._reply.reached_limit and is_near)

    @property
    def tool_input(self) -> str:
        return self._reply.tool_input

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.call.status = status
        self._headers = {name.lower(): value for name, value in headers.items()}
        kind = self._headers.get("content-type", "").lower()
        self._is_streamed = not self._refused and "event-stream" in kind
        self._reply = FORMATS[self.route.api].reader(streamed=self._is_streamed)

    def feed(self, data: bytes) -> None:
        before = self._reply.progress
        self._reply.feed(data)
        if self._reply.progress > before:
            self._heard_at = self._now()
        # An agent may report its turn as soon as it has the last event, so the call goes first.
        if self._reply.over:
            self.conclude(None)

    def conclude(self, interruption: BaseException | None) -> None:
        if self.is_concluded:
            return
        self.is_concluded = True
        reply, call = self._reply, self.call
        reply.end()
        call.model = reply.model
        if self._refused or reply.error:
            self._read_error(reply.error_details or reply.text)
        call.error = self._fault(interruption)
        is_turned_away = call.reason in ("busy", "credit") and not self.has_begun
        # A refusal at the output limit comes after the model has done the work.
        is_refused = self._refused and not reply.reached_limit
        if is_refused or is_turned_away or not (call.status or self.sent):
            call.usage = Usage()
            call.cost_usd = cost(self.route, call.usage, self._prices)
        elif reply.complete:
            call.usage, call.cost_usd = reply.usage, reply.stated_usd
            if call.usage and call.cost_usd is None:
                call.cost_usd = total_cost([0, *map(self._cost_of, reply.charges)])
        if self.was_cut_short and reply.reached_limit:
            call.error = None  # Some providers make an error of it, but the limit was ours.
        if usage := call.usage:
            self.spent = Spend.of(call.cost_usd, usage.total, usage.output)
        elif call.cost_usd is not None:
            self.spent = Spend(call.cost_usd, self._estimate(interruption).tokens)
        else:
            self.spent = self._estimate(interruption)
            call.estimate_usd = None if self.spent.unpriced_tokens else self.spent.usd
        self._record(call)

    def stall(self, patience: float) -> ReevalError | None:
        """The provider's fault, if it still owes a reply and has been silent for that long."""
        silence = self._now() - self._heard_at
        if self.is_concluded or silence < patience:
            return None
        return self._blame(f"had sent nothing for {show_seconds(silence)} when time ran out")

    def _cost_of(self, charge: Charge) -> float | None:
        def on(route: Route) -> float | None:
            usage, model, extras, _ = charge
            tier = self._reply.tier
            return cost(route, usage, self._prices, served=model, extras=extras, tier=tier)

        if charge.is_another_model and charge.model:
            own = on(replace(self.route, model=charge.model))
            return on(self.route) if own is None else own
        return on(self.route)

    def _read_error(self, said: str) -> None:
        self.call.reason = reason = reason_for(self.call.status, said)
        self.asked_wait = asked_wait(self._headers, said, datetime.now(UTC))
        if reason == "outage" and self.call.status == 503 and self.asked_wait:
            self.call.reason = "busy"
        elif reason == "busy" and self.asked_wait > LONGEST_ASKED_WAIT:
            self.call.reason = "credit"

    def _estimate(self, interruption: BaseException | None) -> Spend:
        worst, reply = self._worst, self._reply
        if (so_far := reply.usage) and (prompt := so_far.total - so_far.output):
            worst = replace(worst, input=prompt)
        written = max(FASTEST_OUTPUT * (self._now() - self.started_at), reply.progress)
        # Closing a stream stops the model. One that is to answer all at once may go on.
        is_stream = self._is_streamed or re.search(rb'"stream": ?true', self.body)
        may_go_on = interruption and not self.call.error and not is_stream
        most = self.limit + worst.beyond_limit
        output = most if may_go_on or worst.in_background else min(most, int(written))
        return replace(worst, beyond_limit=0).spend(self.route, self._prices, output)

    @property
    def _refused(self) -> bool:
        return self.call.status is not None and self.call.status >= 300

    def _fault(self, interruption: BaseException | None) -> ReevalError | None:
        reply, status = self._reply, self.call.status
        if status and self._refused:
            said = reply.error or reply.text or "(no message)"
            if status in _ABOUT_THE_KEY and _ABOUT_THE_KEY[status].search(said):
                return rejected_key(self.route, status, said)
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
        if self.call.reason == "credit":
            fix = "Add credit or wait for the quota, then resume the run."
            said = f"the account for {self.route.model} is out of credit or quota: its provider"
            return ReevalError(Code.OUT_OF_CREDIT, f"{said} {problem.rstrip('.')}. {fix}")
        return self._blame(problem)

    def _blame(self, problem: str) -> ReevalError:
        return ReevalError(Code.PROVIDER_FAILED, f"the provider of {self.route.model} {problem}")
