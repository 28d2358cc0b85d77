"""Finishing an attempt from its stored work, when a resume finds that its agent had finished.

Attempts that failed an early check are final. So if those that passed it were made afresh, they
would have to pass it twice, and the rate would sink. For the same reason, stored work is given up
only for what is known before any new result, or for what no result could change. If it turns out
later that it cannot be restored, the attempt is doubtful.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from pytest_reeval.attempt.regrade.lookahead import mentions_ahead, running_frames
from pytest_reeval.attempt.regrade.replay import OUTSIDE, Replay, lacking, unfaithful
from pytest_reeval.attempt.steps import SandboxStep
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line
from pytest_reeval.harness.base import Reply
from pytest_reeval.harness.transcript import Transcript
from pytest_reeval.history.stored import ATTEMPT, StoredRun
from pytest_reeval.plan.stored_work import StoredWork
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.results.record import AttemptRecord, Judgement
from pytest_reeval.results.redaction import REDACTED

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

FILE = "resume.json"

_USES_THE_SANDBOX = frozenset(
    {"exec", "serve", "capture", "seal", "read_file", "read_bytes", "has_file", "wait", "kill"}
)


class Progress(BaseModel, defer_build=True):
    """What an attempt that was stopped leaves for a resume, besides what a regrade needs."""

    judgements: dict[str, list[Judgement]] = {}
    """By a digest of what the judge was given."""

    was_disturbed: bool = False
    """Whether something that a replay would not meet could excuse a failure of the agent's."""

    @classmethod
    def of(cls, state: AttemptState) -> Progress:
        judgements = defaultdict(list)
        for given, judgement in state.judging.answered:
            judgements[_digest(given)].append(judgement)
        earlier = (
            state.replay.progress.judgements if isinstance(state.replay, ResumedReplay) else {}
        )
        has_outage = any(any(ready.proxy.outages()) for ready in state.sandboxes)
        has_broken_off = any(turn.status == "error" for turn in state.conversation.turns)
        return cls(
            judgements=earlier | judgements,
            was_disturbed=has_outage or (has_broken_off and state.seconds_suspended > 0),
        )


class ResumedReplay(Replay):
    def __init__(self, state: AttemptState, stored: StoredRun, work: StoredWork) -> None:
        super().__init__(state, stored, work.attempt)
        self._work = work
        self._has_looked_ahead = False
        self._has_asked_anew = False
        self._is_refusal_fair = False
        self._used: dict[str, int] = defaultdict(int)

    @cached_property
    def progress(self) -> Progress:
        found = Progress()
        for attempt in (self._work.attempt, *self._work.gradings):
            with suppress(ValidationError, ReevalError):
                content = self._stored.read(f"{attempt.folder}/{FILE}") or b"{}"
                one = Progress.model_validate_json(content)
                found.judgements |= one.judgements
                found.was_disturbed |= one.was_disturbed
        return found

    @property
    def refusal(self) -> ReevalError | None:
        """Why the work is given up, if the agent can run in its place with no bias."""
        fault = self._state.calls.fault
        is_refused = fault and fault.code is Code.NOT_RESTORABLE
        return fault if is_refused and (self._is_refusal_fair or not self._has_news()) else None

    @property
    def missing_key(self) -> str | None:
        """Preflight has asked for none that only this attempt's agent needs."""
        routes, variables = self._state.cell.recipe.routes, self._state.run.project.variables
        lacking = (route for route in routes if route.key_required and not route.key(variables))
        return next((route.key_variable for route in lacking), None)

    def judgement_on(self, given: object) -> Judgement | None:
        """A question that was answered is not asked again, or the work would have to pass twice."""
        digest = _digest(given)
        number, self._used[digest] = self._used[digest], self._used[digest] + 1
        found = self.progress.judgements.get(digest, [])[number : number + 1]
        self._has_asked_anew |= not found
        return next(iter(found), None)

    def before_call(self, name: str) -> None:
        """Where the attempt was stopped, refuse the work if the rest of the eval may need more."""
        state = self._state
        if self._has_looked_ahead or state.has_body_ended or not self._has_caught_up(name):
            return
        self._has_looked_ahead = True
        if refusal := self._refusal_for_the_rest():
            self._is_refusal_fair = True
            raise state.calls.note(refusal)

    async def take_turn(self, ready: ReadySandbox, prompt: str, transcript: Transcript) -> Reply:
        reply = await super().take_turn(ready, prompt, transcript)
        clock, turn = (
            self._state.calls.clock,
            self.recorded.turns[len(self._state.conversation.turns)],
        )
        # The checks get the time that the agent left them, unless the judge once used that up.
        if (self.recorded.duration_ms or 0) < 1000 * clock.limit:
            clock.use(turn.duration_ms / 1000)
        return reply

    def describe(self, record: AttemptRecord) -> None:
        """Give the record what only the attempt in which the agent ran can say."""
        recorded = self.recorded
        record.work_of = recorded.folder
        if record.turns:
            record.usage, record.cost_usd = recorded.usage, recorded.cost_usd
            record.duration_ms = (record.duration_ms or 0) + (record.agent_ms or 0)
        if (now := record.egress) and (then := recorded.egress):
            now.contacted = sorted({*now.contacted, *then.contacted})
            now.blocked = sorted({*now.blocked, *then.blocked})
        if (error := record.error) and error.code == Code.NOT_RESTORABLE.name:
            error.doubt = None if self.refusal else "not restored"
            if self.refusal:
                fix = f"Set {self.missing_key}, and resume" if self.missing_key else "Resume"
                error.message = f"{why(self.refusal)}. {fix} to run its agent again."

    def _check_record(self) -> None:
        self._read(ATTEMPT)  # It is written last, so the others are whole.
        if self.progress.was_disturbed:
            raise unfaithful("a host was down, or pytest was suspended, while the agent worked")
        if REDACTED.encode() in self._read("transcript.jsonl"):
            raise unfaithful("its transcript held a secret, which a check may look for")

    def _has_caught_up(self, call: str) -> bool:
        state, recorded = self._state, self.recorded
        return (
            len(state.conversation.turns) >= len(recorded.turns)
            and len(state.checks.made) >= len(recorded.checks)
            and (call == "judge" or self._new_results() >= 0)
        )

    def _new_results(self) -> int:
        """How many more commands have ended than had then."""
        now, then = (
            sum(not step.sealed and step.kind != "read" for step in each.steps if step.result)
            for each in (self._state.trace_log.restorable, self.restorable)
        )
        return now - then

    def _has_news(self) -> bool:
        """Whether the eval may have come this far by a result that was not known before."""
        has_checked = len(self._state.checks.made) > len(self.recorded.checks)
        has_run = bool(self._state.conversation.turns) and self._new_results() > 0
        return has_checked or has_run or bool(self._has_asked_anew and self._state.judging.answered)

    def _refusal_for_the_rest(self) -> ReevalError | None:
        body = self._state.body_coroutine
        ahead = mentions_ahead(running_frames(body)) if body else None
        if ahead is None or "send" in ahead.names:
            return unfaithful("the eval may go on to a turn that was never taken")
        if ahead.names.isdisjoint(_USES_THE_SANDBOX):
            return None
        if lost := self._lost():
            return lacking(lost)
        if self._had_a_process:
            return unfaithful("the checks to come may depend on a server that ran beside the agent")
        if any(map(OUTSIDE.search, ahead.texts)):
            return unfaithful("the checks to come may look outside the workspace")
        return None

    async def _verify(self, *, has_passed: bool) -> None:
        if how := self._contradiction():
            self._is_refusal_fair = True
            raise unfaithful(f"its sandbox is not as the agent left it: {how}")
        await super()._verify(has_passed=has_passed)

    def _contradiction(self) -> str | None:
        """The eval is as it was, so what it found then it must find again."""
        state, recorded = self._state, self.recorded
        had_passed: dict[str, list[bool]] = defaultdict(list)
        for old in reversed(recorded.checks):
            had_passed[old.label].append(old.status == "pass")
        for check in state.checks.made:
            earlier = had_passed[check.label]
            if earlier and earlier.pop() is bool(check.failure) and not check.by_judge:
                return f"`{one_line(check.label)}` ends otherwise"
        is_short = len(state.checks.made) < len(recorded.checks) and not self._has_news()
        if is_short or len(state.conversation.turns) < len(recorded.turns):
            return "the eval ends sooner"
        return None

    async def _check_results(self, recorded: list[SandboxStep], today: list[SandboxStep]) -> None:
        self._is_refusal_fair = True
        await super()._check_results(recorded, today)
        self._is_refusal_fair = False


def why(refusal: ReevalError) -> str:
    """Without the advice that is meant for a regrade."""
    return refusal.message.rpartition(". Run it again")[0] or refusal.message


def _digest(given: object) -> str:
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()
