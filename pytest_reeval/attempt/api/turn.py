"""One turn of the conversation with an agent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_reeval.attempt.api.matchers import Matchers
from pytest_reeval.attempt.api.workspace import Workspace
from pytest_reeval.attempt.diffs import TurnDiff
from pytest_reeval.common.usage import Usage
from pytest_reeval.harness.transcript import Event, Status

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Turn(Matchers, Workspace):
    """It does not change afterwards, but its commands and files are the workspace's of now."""

    _state: AttemptState = field(kw_only=False)
    number: int
    prompt: str

    text: str
    """The agent's final message."""

    status: Status

    diff: TurnDiff
    """All that the agent has changed, in this turn and the earlier ones."""

    changes: TurnDiff
    """What it changed in this turn alone."""

    transcript: Sequence[Event]
    usage: Usage | None
    cost_usd: float | None
    model: str | None

    duration: float
    """In seconds."""

    @property
    def _turns(self) -> Sequence[Turn]:
        return (self,)

    def __repr__(self) -> str:
        return f"<turn {self.number}>"
