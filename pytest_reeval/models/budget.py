"""How a model request is paid for. The ledger that holds the caps is in `run/budget`.

Everything here is plain data, because a request may come from an xdist worker.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol, TypedDict

from pytest_reeval.models.backoff import Backoff

MIN_OUTPUT_TOKENS = 512
"""The output limit of a request is never lowered below this many tokens."""

AMPLE_OUTPUT_TOKENS = 4096
"""Few replies are longer than this, so a request waits for this limit and does not take less."""


class Spend(NamedTuple):
    """An amount in each of the units that a budget caps."""

    usd: float = 0
    tokens: float = 0
    unpriced_tokens: float = 0
    unpriced_output: float = 0

    @classmethod
    def of(cls, usd: float | None, tokens: int, output: int) -> Spend:
        """Describe a call. `usd` is None if it has no price, and `tokens` includes `output`."""
        return cls(0, tokens, tokens, output) if usd is None else cls(usd, tokens)

    def plus(self, other: Spend, times: float = 1) -> Spend:
        return Spend(*(a + times * b for a, b in zip(self, other, strict=True)))

    def times(self, factor: float) -> Spend:
        return Spend(*(factor * amount for amount in self))

    def share_of(self, caps: Spend) -> float:
        """Return the fraction that this takes of whichever cap it uses the most of."""
        return max(amount / cap for amount, cap in zip(self, caps, strict=True))


Amounts = tuple[float, ...]
"""A `Spend` as a plain tuple, which execnet can send."""


class BudgetRequest(TypedDict):
    """What one model request asks of the budget."""

    provider: str
    attempt: str | None

    is_agent: bool
    """False for a judge, whose request finishes an attempt and so never waits for older ones."""

    input: Amounts
    """The most that the prompt can cost."""

    per_token: Amounts
    """What each token of the output limit can cost."""

    output: int
    """The output limit that the request asked for."""

    lowered: tuple[int, int]
    """The lowest and the highest value that the output limit may be lowered to."""


class BudgetAccount(Protocol):
    """Where a meter reserves and pays for its requests. A ticket identifies one request."""

    async def reserve(self, ticket: int, need: BudgetRequest) -> int:
        """Wait until the request may be sent, and return its output limit.

        Raises `BUDGET_SPENT` if it can never be sent.
        """

    async def settle(self, ticket: int, spent: Amounts, output: int = 0) -> None:
        """Replace a reservation, granted or not, with what was really spent.

        `output` is the number of tokens in the reply, or 0 if none came.
        """

    async def back_off(self, provider: str, asked: float, why: str) -> bool:
        """Hold back every request to a busy provider. Return False if it is time to give up."""

    async def stop_run(self, reason: str) -> None:
        """Start no more attempts, because none could be paid for."""


class UnlimitedAccount:
    """An account with no caps, for calls outside a run. It still waits for a busy provider."""

    def __init__(self) -> None:
        self.backoff = Backoff(say=lambda text: None)
        self._providers: dict[int, str] = {}

    async def reserve(self, ticket: int, need: BudgetRequest) -> int:
        await self.backoff.wait(need["provider"])
        self._providers[ticket] = need["provider"]
        return need["output"]

    async def settle(self, ticket: int, spent: Amounts, output: int = 0) -> None:
        if (provider := self._providers.pop(ticket, None)) and output:
            self.backoff.note_answer(provider)

    async def back_off(self, provider: str, asked: float, why: str) -> bool:
        return self.backoff.note_refusal(provider, asked, why)

    async def stop_run(self, reason: str) -> None:
        """Do nothing, as there are no attempts to stop."""
