"""The hard cap on a run's tokens and dollars."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import dollars


class Spend(NamedTuple):
    tokens: int
    usd: float


class Ledger:
    """A request is sent only once its worst case fits beside those of all the others."""

    def __init__(self, *, tokens: int | None, usd: float) -> None:
        self.spent = Spend(0, 0)
        self.reserved: dict[int, Spend] = {}

        self.refusal: str | None = None
        """Why a request was first refused."""

        self._tokens = tokens
        self._usd = usd
        self._asking: set[int] = set()
        self._settled = asyncio.Event()

    async def reserve(self, ticket: int, tokens: int, usd: float) -> None:
        worst = Spend(tokens, usd)
        self._asking.add(ticket)
        while ticket in self._asking:
            if refusal := self._overrun(worst):
                self._asking.remove(ticket)
                self.refusal = self.refusal or refusal
                raise ReevalError(Code.BUDGET_SPENT, refusal)
            if self._overrun(_sum(worst, *self.reserved.values())):
                await self._settled.wait()
            else:
                self._asking.remove(ticket)
                self.reserved[ticket] = worst

    async def settle(self, ticket: int, tokens: int, usd: float) -> None:
        self._asking.discard(ticket)
        self.reserved.pop(ticket, None)
        self.spent = _sum(self.spent, Spend(tokens, usd))
        self._settled.set()
        self._settled = asyncio.Event()

    def _overrun(self, more: Spend) -> str | None:
        spent = self.spent
        if spent.usd + more.usd > self._usd:
            name, amounts = "usd", [dollars(usd) for usd in (self._usd, spent.usd, more.usd)]
        elif self._tokens and spent.tokens + more.tokens > self._tokens:
            name, amounts = "tokens", [f"{n:,}" for n in (self._tokens, spent.tokens, more.tokens)]
        else:
            return None
        return (
            f"budget.{name} is {amounts[0]}, {amounts[1]} is spent, and the next model request "
            f"could take up to {amounts[2]}. Raise the budget to finish the run."
        )


def _sum(*parts: Spend) -> Spend:
    return Spend(sum(part.tokens for part in parts), sum(part.usd for part in parts))
