"""Putting an earlier attempt's recorded work back, in place of an agent, to grade it again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_reeval.harness.base import Reply
from pytest_reeval.harness.transcript import Transcript, from_json
from pytest_reeval.history.stored import StoredRun
from pytest_reeval.provision.site import Site
from pytest_reeval.results.record import AttemptRecord
from pytest_reeval.results.redaction import REDACTED
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import one_line
from pytest_reeval.spec.usage import Usage

if TYPE_CHECKING:
    from pytest_reeval.attempt.life import Life

# Without a repository, so that nothing in the workspace's own can change how a patch applies.
_APPLY = ["git", "-c", "core.autocrlf=false", "apply", "--binary", "--whitespace=nowarn"]
_NO_REPOSITORY = {"GIT_DIR": "/dev/null", "GIT_CONFIG_GLOBAL": "/dev/null"}


@dataclass(frozen=True)
class Recording:
    stored: StoredRun
    attempt: AttemptRecord

    def read(self, name: str) -> bytes:
        content = self.stored.read(f"{self.attempt.folder}/{name}")
        if content is None:
            raise self.unfaithful(f"its {name} was not kept")
        return content

    def unfaithful(self, why: str) -> ReevalError:
        message = f"not regraded, as {why}. Run it again with a real agent to score it."
        return ReevalError(Code.NOT_RESTORABLE, message)

    def check_environment(self, digest: str) -> None:
        if digest != self.attempt.environment_digest:
            raise self.unfaithful("its environment has changed")


class Replay:
    """Gives each recorded turn to the same prompt. Anything else is refused, and never scored."""

    def __init__(self, life: Life, recording: Recording) -> None:
        self.version = recording.attempt.agent_version
        self._life = life
        self._recording = recording

        self._missing: list[str] = []
        """What the turns so far did that no patch holds."""

    async def take_turn(self, site: Site, prompt: str, transcript: Transcript) -> Reply:
        recording, index = self._recording, len(self._life.conversation.turns)
        duration, status = 0.0, "error"
        try:
            if index >= len(recording.attempt.turns):
                raise recording.unfaithful(f"the eval takes a turn {index + 1}, and it had none")
            turn = recording.attempt.turns[index]
            said = self._life.run.redactor.text(prompt).encode(errors="replace")
            if said != recording.read(f"turns/{index + 1}.prompt.txt"):
                raise recording.unfaithful(f"the prompt of turn {index + 1} has changed")
            error = recording.attempt.error
            timed_out = turn.status == "aborted" and error and error.kind == "timeout"
            if not turn.is_whole and not timed_out:
                raise recording.unfaithful(f"turn {index + 1} was not finished or not kept whole")
            recording.read("transcript.jsonl")
            for line in recording.stored.transcript(recording.attempt):
                if line.get("turn") == index and (event := from_json(line)):
                    transcript.add(event)
            await self._apply(site, recording.read(f"turns/{index + 1}.patch"))
            self._missing += turn.unrecorded
            duration, status = turn.duration_ms / 1000, turn.status
        finally:
            transcript.end(status, duration)
        if timed_out:
            self._life.calls.expire()
            await asyncio.Future()
        return Reply(
            text=transcript.final_message or turn.text,
            error="the recorded turn failed" if turn.status == "error" else None,
            usage=Usage(**dict(turn.usage)) if turn.usage else None,
            cost_usd=turn.cost_usd,
            model=turn.model,
        )

    def check_access(self, path: str | None = None) -> None:
        """Refuse to read a path, or with none to run a command, that could miss the agent's work."""
        for missing in self._missing:
            if path is None or f"{path.removeprefix('./')}/".startswith(f"{missing.rstrip('/')}/"):
                what = f"the agent also left {one_line(missing)}, which no patch holds"
                raise self._recording.unfaithful(what)
        if path and path.startswith(("~", "/")) and not path.startswith(self._workspace):
            raise self._recording.unfaithful(f"{one_line(path)} is outside the recorded workspace")

    @property
    def _workspace(self) -> str:
        return self._life.sites[0].sandbox.workspace

    async def _apply(self, site: Site, patch: bytes) -> None:
        if not patch:
            return
        done = await site.sandbox.exec(_APPLY, env=_NO_REPOSITORY, stdin=patch)
        if done.exit_code:
            cause = one_line(done.stderr.decode(errors="replace"))
            raise self._recording.unfaithful(f"its changes no longer apply ({cause})")
