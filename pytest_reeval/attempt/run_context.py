"""What an attempt needs from the run that it is a part of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_reeval.attempt.io_loop import IoLoop
from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.models.budget import BudgetAccount
from pytest_reeval.plan.attempts import EvalPlan
from pytest_reeval.plan.previous_run import PreviousRun
from pytest_reeval.plan.project import Project
from pytest_reeval.results.redaction import Redactor


class CoordinatorApi(BudgetAccount, Protocol):
    """What an attempt asks of the run's coordinator, which may be in another process."""

    async def admit(self, id: str, runs_agent: bool) -> dict[str, Any] | None:
        """Wait for the attempt's turn. Gives a `Skip` if it is not to be made."""

    async def end(self, id: str, is_finished: bool) -> None:
        """The eval's body is over, so no more money need be kept for it."""

    async def keep(self, backend: dict[str, Any], image: str) -> None:
        """Discard this image when the run ends."""


@dataclass(kw_only=True)
class RunContext:
    """What the attempts of one process have in common."""

    project: Project
    io_loop: IoLoop
    host: Host
    coordinator: CoordinatorApi
    redactor: Redactor
    verbosity: int

    show_step: Callable[[str, str], None]
    """Tells the live view or the heartbeat what an attempt is doing."""

    case_numbers: Mapping[EvalPlan, int] = field(default_factory=dict)
    """With an attempt's own number, this picks its engine: the same one for every arm."""

    earlier: PreviousRun | None = None
    """The run that is resumed or regraded, whose recorded work may stand in for an agent."""

    fault: ReevalError | None = None
    """What preflight found, if it is an infra error for every attempt."""
