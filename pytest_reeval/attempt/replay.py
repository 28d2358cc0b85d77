"""Putting an earlier attempt's recorded work back, in place of an agent, to grade it again."""

from __future__ import annotations

import asyncio
import posixpath
from typing import TYPE_CHECKING

from pytest_reeval.harness.base import Reply
from pytest_reeval.harness.transcript import Transcript, from_json
from pytest_reeval.plan.earlier import Earlier
from pytest_reeval.provision.site import Site
from pytest_reeval.results.record import TurnRecord
from pytest_reeval.sandbox.supervisor.terms import IN_TMP
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import one_line
from pytest_reeval.spec.usage import Usage

if TYPE_CHECKING:
    from pytest_reeval.attempt.life import Life

_APPLY = ["git", "apply", "--binary", "--whitespace=nowarn"]
# So that nothing in the workspace's own repository can change how a patch applies.
_NO_REPOSITORY = {"GIT_DIR": "/dev/null", "GIT_CONFIG_GLOBAL": "/dev/null"}


class Replay:
    """Gives each recorded turn to the same prompt. Anything else is refused, and never scored."""

    def __init__(self, life: Life, earlier: Earlier) -> None:
        self.recorded = earlier.attempts[life.slot.key]
        self._life = life
        self._stored = earlier.stored

    def check_start(self, environment_digest: str) -> None:
        error = self.recorded.error
        if environment_digest != self.recorded.environment_digest:
            raise _unfaithful("its environment has changed")
        if error and error.code in (Code.OUT_OF_MEMORY.name, Code.SANDBOX_FAILED.name):
            raise _unfaithful("its sandbox had failed")

    def check_access(self, site: Site, path: str | None, command: str) -> None:
        """Refuse to use a path or, with none, to run a command, if that could miss some work."""
        turns = self.recorded.turns[: len(self._life.conversation.turns)]
        workspace = site.sandbox.workspace
        inner = path and posixpath.relpath(posixpath.join(workspace, path), workspace)
        if turns and inner and inner.partition("/")[0] in ("~", ".."):
            raise _unfaithful(
                f"{one_line(str(path))} is outside the workspace, which alone is kept"
            )
        for missing in (each.rstrip("/") for turn in turns for each in turn.unrecorded):
            if missing.startswith(IN_TMP):
                # Nearly every agent leaves scratch files, on which nothing depends by chance.
                is_needed = f"/{missing.removeprefix(IN_TMP)}" in command
            else:
                is_needed = not inner or f"{inner}/".startswith(f"{missing}/")
            if is_needed:
                raise _unfaithful(f"the agent also left {one_line(missing)}, which no patch holds")

    async def take_turn(self, site: Site, prompt: str, transcript: Transcript) -> Reply:
        number = len(self._life.conversation.turns) + 1
        try:
            turn = self._turn(number, prompt)
            self._read("transcript.jsonl")
            for line in self._stored.transcript(self.recorded):
                if line.get("turn") == number - 1 and (event := from_json(line)):
                    transcript.add(event)
            await _apply(site, self._read(f"turns/{number}.patch"))
        except BaseException:
            transcript.end("error")
            raise
        transcript.end(turn.status, turn.duration_ms / 1000)
        if turn.status == "aborted":
            # No check can make up for an agent that ran out of time.
            self._life.calls.expire()
            await asyncio.Future()
        return Reply(
            text=transcript.final_message or turn.text,
            error="the recorded turn failed" if turn.status == "error" else None,
            usage=Usage(**dict(turn.usage)) if turn.usage else None,
            cost_usd=turn.cost_usd,
            model=turn.model,
        )

    def _turn(self, number: int, prompt: str) -> TurnRecord:
        if number > len(self.recorded.turns):
            raise _unfaithful(f"the eval takes a turn {number}, which it did not have")
        turn, error = self.recorded.turns[number - 1], self.recorded.error
        said = self._life.run.redactor.text(prompt).encode(errors="replace")
        if said != self._read(f"turns/{number}.prompt.txt"):
            raise _unfaithful(f"the prompt of turn {number} has changed")
        if not turn.is_whole and not (
            turn.status == "aborted" and error and error.kind == "timeout"
        ):
            raise _unfaithful(f"turn {number} was cut off, or its patch was cut short or masked")
        return turn

    def _read(self, name: str) -> bytes:
        content = self._stored.read(f"{self.recorded.folder}/{name}")
        if content is None:
            raise _unfaithful(f"its {name} was not kept")
        return content


async def _apply(site: Site, patch: bytes) -> None:
    done = await site.sandbox.exec(_APPLY, env=_NO_REPOSITORY, stdin=patch) if patch else None
    if done and done.exit_code:
        cause = one_line(done.stderr.decode(errors="replace"))
        raise _unfaithful(f"its changes no longer apply ({cause})")


def _unfaithful(why: str) -> ReevalError:
    message = f"not regraded, as {why}. Run it again with its agent to score it."
    return ReevalError(Code.NOT_RESTORABLE, message)
