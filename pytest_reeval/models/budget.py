"""What a model request asks of the run's budget. It is plain data, as it may come from a worker."""

from __future__ import annotations

from typing import NamedTuple, Protocol, TypedDict

from pytest_reeval.models.backoff import Backoff

LEAST_OUTPUT = 512
"""The lowest that the output limit of a request is ever made."""


class Spend(NamedTuple):
    usd: float = 0
    tokens: float = 0
    unpriced_tokens: float = 0
    unpriced_output: float = 0

    @classmethod
    def of(cls, usd: float | None, tokens: int, output: int) -> Spend:
        """`usd` is None for a model with no price, and `output` is a part of `tokens`."""
        return cls(0, tokens, tokens, output) if usd is None else cls(usd, tokens)

    def plus(self, other: Spend, times: float = 1) -> Spend:
        return Spend(*(a + times * b for a, b in zip(self, other, strict=True)))


Amounts = tuple[float, ...]
"""A `Spend`, as a plain tuple."""


class Need(TypedDict):
    provider: str
    attempt: str | None

    is_agent: bool
    """A judge's request is the last bit of an attempt, and so never waits for an older one."""

    input: Amounts
    """The most that the prompt can cost."""

    per_token: Amounts
    """What each token of the output limit can cost."""

    output: int
    """The limit that was asked for."""

    lowered: tuple[int, int]
    """The least and the most that the limit may be lowered to."""


class BudgetAccount(Protocol):
    async def reserve(self, ticket: int, need: Need) -> int:
        """Wait for the provider and for room, and give the output limit. Raises `BUDGET_SPENT`."""

    async def settle(self, ticket: int, spent: Amounts, output: int = 0) -> None:
        """Replace a reservation, granted or not, with what was really spent.

        `output` is the length of the reply, if one came.
        """

    async def back_off(self, provider: str, asked: float, why: str) -> bool:
        """Hold back every request to a busy provider. False if waiting is of no more use."""

    async def halt(self, reason: str) -> None:
        """Start no more attempts, as none could be paid for."""


class Unlimited:
    """The budget of calls that are part of no run."""

    def __init__(self) -> None:
        self.backoff = Backoff(say=lambda text: None)
        self._providers: dict[int, str] = {}

    async def reserve(self, ticket: int, need: Need) -> int:
        await self.backoff.wait(need["provider"])
        self._providers[ticket] = need["provider"]
        return need["output"]

    async def settle(self, ticket: int, spent: Amounts, output: int = 0) -> None:
        if (provider := self._providers.pop(ticket, None)) and output:
            self.backoff.note_answer(provider)

    async def back_off(self, provider: str, asked: float, why: str) -> bool:
        return self.backoff.note_refusal(provider, asked, why)

    async def halt(self, reason: str) -> None:
        """There are no attempts to stop."""
