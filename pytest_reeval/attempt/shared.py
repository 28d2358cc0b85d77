"""What an attempt needs from the run that it is a part of."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_reeval.attempt.engine import Engine
from pytest_reeval.plan.earlier import Earlier
from pytest_reeval.plan.project import Project
from pytest_reeval.plan.slots import EvalPlan
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.spec.errors import ReevalError
from pytest_reeval.spec.host import Host


class Accounts(Protocol):
    async def reserve(self, ticket: int, tokens: int, usd: float) -> None:
        """Wait until this worst case fits the budget. Raises `BUDGET_SPENT`."""

    async def settle(self, ticket: int, tokens: int, usd: float) -> None:
        """Replace a reservation, granted or not, with what was really spent."""


class Hub(Accounts, Protocol):
    """What an attempt asks of the run's coordinator, which may be in another process."""

    async def admit(self, id: str) -> dict[str, Any] | None:
        """Wait for the attempt's turn. Gives a `Skip` if it is not to be made."""

    async def keep(self, backend: dict[str, Any], image: str) -> None:
        """Discard this image when the run ends."""


@dataclass(kw_only=True)
class Shared:
    """What the attempts of one process have in common."""

    project: Project
    engine: Engine
    host: Host
    hub: Hub
    redactor: Redactor
    verbosity: int

    show_step: Callable[[str, str], None]
    """Tells the live view or the heartbeat what an attempt is doing."""

    case_numbers: Mapping[EvalPlan, int] = field(default_factory=dict)
    """With an attempt's own number, this picks its engine: the same one for every arm."""

    regraded: Earlier | None = None
    """The run whose recorded work stands in for the agents."""

    fault: ReevalError | None = None
    """What preflight found, if it is an infra error for every attempt."""


@dataclass(frozen=True)
class HubPurse:
    hub: Accounts
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext

    async def reserve(self, tokens: int, usd: float) -> int:
        # The ticket is made here so that a request can be withdrawn before its answer arrives.
        ticket = secrets.randbits(62)
        try:
            with self.waiting():
                await self.hub.reserve(ticket, tokens, usd)
        except asyncio.CancelledError:
            await self.settle(ticket, 0, 0)
            raise
        return ticket

    async def settle(self, ticket: int, tokens: int, usd: float) -> None:
        await self.hub.settle(ticket, tokens, usd)
