"""Running one attempt. This is what the pytest plugin holds of it."""

from __future__ import annotations

import asyncio

from pytest_reeval.attempt.regrade.resumed import ResumedReplay, why
from pytest_reeval.attempt.run_context import RunContext
from pytest_reeval.attempt.state import AttemptState
from pytest_reeval.plan.attempts import PlannedAttempt


class AttemptRunner:
    def __init__(
        self,
        id: str,
        planned: PlannedAttempt,
        run: RunContext,
        loop: asyncio.AbstractEventLoop,
        refused: AttemptState | None = None,
    ) -> None:
        self.state = state = AttemptState(id, planned, run, loop, refused)
        self.c, self.run_body, self.close = state.c, state.run_body, state.close

    @property
    def reason_to_rerun(self) -> str | None:
        """Why the stored work was given up, if the agent can run again in this resume."""
        replay = self.state.replay
        if isinstance(replay, ResumedReplay) and replay.refusal and not replay.missing_key:
            return why(replay.refusal)
        return None
