"""Putting an earlier attempt's recorded work back, in place of an agent, to grade it again."""

from __future__ import annotations

import asyncio
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from pytest_reeval.attempt.regrade import restoration
from pytest_reeval.attempt.steps import FILE, CommandResult, Restorable, SandboxStep
from pytest_reeval.common.errors import Code, Exit, ReevalError
from pytest_reeval.common.text import one_line
from pytest_reeval.common.usage import Usage
from pytest_reeval.harness.base import Reply
from pytest_reeval.harness.transcript import Transcript, from_json
from pytest_reeval.history.stored import StoredRun
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.results.record import AttemptRecord, Judgement, TurnRecord
from pytest_reeval.results.redaction import REDACTED
from pytest_reeval.sandbox.diff import FileChange, is_named

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

_APPLY = ["git", "apply", "--binary", "--whitespace=nowarn"]
# So that nothing in the workspace's own repository can change how a patch applies.
_NO_REPOSITORY = {"GIT_DIR": "/dev/null", "GIT_CONFIG_GLOBAL": "/dev/null"}

OUTSIDE = re.compile(
    r"(?<![\w/.-])(~|/tmp|/var/tmp|/dev/shm|/home)(/|(?!\S))|\$\{?(HOME|TMPDIR|XDG_)"
)
"""Names a folder that the agent can write to, other than the workspace."""


class Replay:
    """Gives each recorded turn to the same prompt. Anything else is refused, and never scored."""

    def __init__(self, state: AttemptState, stored: StoredRun, recorded: AttemptRecord) -> None:
        self.recorded = recorded
        self._state = state
        self._stored = stored
        self._had_a_process = False
        self._is_verified = False

    @cached_property
    def restorable(self) -> Restorable:
        try:
            return Restorable.read(self._stored, self.recorded)
        except ValueError:
            raise unfaithful(f"its {FILE} is damaged") from None

    def ignored(self, index: int) -> tuple[FileChange, ...]:
        """What a turn changed in ignored files. It is known, but it cannot be put back."""
        turn = self.restorable.ignored[index : index + 1]
        return tuple(FileChange.between(*change) for changes in turn for change in changes)

    def judgement_on(self, given: object) -> Judgement | None:
        """One that stands. A regrade asks today's judges."""
        return None

    def check_start(self, environment_digest: str) -> None:
        if environment_digest != self.recorded.environment_digest:
            raise unfaithful("its environment has changed")
        self._check_record()

    def _check_record(self) -> None:
        error = self.recorded.error
        if error and error.code in (Code.OUT_OF_MEMORY.name, Code.SANDBOX_FAILED.name):
            raise unfaithful("its sandbox had failed")

    def check_read(self, ready: ReadySandbox, path: str) -> None:
        """Refuse to read a path that could lack some of the agent's work."""
        workspace = ready.sandbox.workspace
        inner = posixpath.relpath(posixpath.join(workspace, path), workspace)
        if self._state.conversation.turns and inner.partition("/")[0] in ("~", ".."):
            raise unfaithful(f"{one_line(path)} is outside the workspace, which alone is kept")
        self.check_unread(lambda left: f"{inner}/".startswith(f"{left.rstrip('/')}/"))

    def check_unread(self, is_read: Callable[[str], bool]) -> None:
        """Refuse to read any of the ignored paths that the agent changed."""
        for span in self._state.conversation.spans:
            for change in span.diff.ignored:
                if is_read(change.path):
                    raise lacking(change.path)

    def check_listed(self, ignored: Sequence[FileChange], patterns: Sequence[str]) -> None:
        """Refuse to look for changes inside a folder that is recorded only as a whole."""
        for path in (change.path for change in ignored if change.path.endswith("/")):
            if is_named(posixpath.basename(path[:-1]), patterns):
                raise self._state.calls.note(lacking(path))

    async def verify(self, raised: BaseException | None) -> None:
        """Once the eval's body has ended, refuse a verdict that may come of the restoring."""
        state, calls = self._state, self._state.calls
        turns = state.conversation.turns
        is_a_verdict = raised is None or isinstance(raised, Exception)
        if calls.fault or not (turns and is_a_verdict) or turns[-1].status == "aborted":
            return
        try:
            if self._is_verified:
                raise unfaithful("the run was interrupted")
            self._is_verified = True
            self._check_masks()
            has_passed = not raised and not state.checks.failed(None)
            with calls.clock.paused():
                await self._verify(has_passed=has_passed)
            if not has_passed:
                self._check_failure_is_new(raised)
        except ReevalError as error:
            calls.fault = error if error.code.exit is Exit.INFRA else unfaithful(error.message)

    def _check_failure_is_new(self, raised: BaseException | None) -> None:
        """The same code on the same work passes again, unless a judge has changed its mind."""
        state, earlier = self._state, self._state.run.earlier
        if not (earlier and state.planned.key[:2] in earlier.same_evals):
            return
        if (error := self.recorded.error) and error.code == Code.NOT_RESTORABLE.name:
            raise ReevalError(Code.NOT_RESTORABLE, error.message)
        had_failed = {check.label for check in self.recorded.checks if check.status != "pass"}
        had_passed = {check.label for check in self.recorded.checks} - had_failed
        failed = [check for check in state.checks.failed(raised) if not check.by_judge]
        if label := next((check.label for check in failed if check.label in had_passed), None):
            raise unfaithful(f"`{one_line(label)}` now fails, though the eval has not changed")
        if self.recorded.outcome == "pass" and not state.judging.answered:
            raise unfaithful("it now fails, though the eval has not changed")

    def _check_masks(self) -> None:
        """A check that now ends otherwise may have read what the record has masked."""
        had_passed = {check.label: check.status == "pass" for check in self.recorded.checks}
        # The checks of a regrade that was refused say nothing of how they once ended.
        error = self.recorded.error
        is_unknown = error is not None and error.code == Code.NOT_RESTORABLE.name
        made = [check for check in self._state.checks.made if not check.by_judge]
        differs = is_unknown or any(had_passed.get(c.label) is bool(c.failure) for c in made)
        if differs and REDACTED.encode() in self._read("transcript.jsonl"):
            raise unfaithful("its transcript held a secret, which a check may look for")

    async def _verify(self, *, has_passed: bool) -> None:
        state, made = self._state, self._state.trace_log.restorable
        taken = len(state.conversation.turns)
        today, recorded = [self._masked(step) for step in made.steps], self.restorable.steps
        if any(step.turn is None for step in recorded):
            recorded = restoration.with_options(recorded, today, taken)
        today, recorded = (
            [step for step in steps if not step.sealed and (step.turn or 0) <= taken]
            for steps in (today, recorded)
        )
        read = {step.text for step in today if step.kind == "read"}
        recorded = [step for step in recorded if step.kind != "read" or step.text in read]
        if made.complete and not any(step.turn and step.kind != "write" for step in today):
            return

        # No recorded result says what a new command needs, so any loss that we know of counts.
        new = restoration.new_commands(recorded, today)
        if new and (lost := self._lost()):
            raise lacking(lost)
        if has_passed and self.recorded.outcome == "pass":
            return
        await self._check_results(recorded, today)
        if new and self._had_a_process:
            raise unfaithful("a new command may depend on a server that ran beside the agent")
        if outside := next((step for step in new if OUTSIDE.search(step.text)), None):
            what = f"the new command `{one_line(outside.text)}`"
            raise unfaithful(f"{what} looks outside the workspace, which alone is kept")

    def _lost(self) -> str | None:
        """Something that the turns so far have left, and that is not restored."""
        turns = self.recorded.turns[: len(self._state.conversation.turns)]
        left = (each for turn in turns for each in turn.unrecorded)
        return next((each for each in left if not each.startswith("$TMPDIR/")), None)

    async def _check_results(self, recorded: list[SandboxStep], today: list[SandboxStep]) -> None:
        if not (self._state.trace_log.restorable.complete and self.restorable.complete):
            raise unfaithful("its commands were too many to record")
        both = min(len(recorded), len(today))
        is_unchanged = today[:both] == recorded[:both]
        results = [step.result for step in today[:both]] if is_unchanged else None
        expected = recorded[:both] if is_unchanged else recorded
        if how := await restoration.difference(expected, results, self._run_again):
            raise unfaithful(f"its sandbox is not as the agent left it: {how}")

    async def _run_again(self, steps: Sequence[SandboxStep]) -> list[CommandResult | None]:
        """The results of recorded steps, in one more restored sandbox."""
        if not any(step.turn and step.result for step in steps):
            return [None] * len(steps)
        if lost := next((step for step in steps if step.digest), None):
            raise unfaithful(f"the data for `{one_line(lost.text)}` was not kept")
        self._state.trace("check", "running the recorded commands in another sandbox")
        ready = await (await self._state.ready()).another()
        try:
            async with asyncio.timeout(self._state.calls.clock.limit):
                results = await restoration.run_steps(steps, ready, partial(self._apply, ready))
        except TimeoutError:
            raise unfaithful("its recorded commands no longer end in time") from None
        finally:
            await ready.close()
        return [self._masked_result(result) for result in results]

    def _masked(self, step: SandboxStep) -> SandboxStep:
        """As a record would have it."""
        texts = {"text": step.text, "data": step.data, "env": step.env, "cwd": step.cwd}
        masked: dict[str, Any] = self._state.run.redactor.json(texts)
        return replace(step, **masked, result=self._masked_result(step.result))

    def _masked_result(self, result: CommandResult | None) -> CommandResult | None:
        return result and CommandResult(**self._state.run.redactor.json(asdict(result)))

    async def take_turn(self, ready: ReadySandbox, prompt: str, transcript: Transcript) -> Reply:
        number = len(self._state.conversation.turns) + 1
        try:
            turn = self._turn(number, prompt)
            for line in self._lines[number - 1]:
                if event := from_json(line):
                    transcript.add(event)
            await self._apply(ready, number)
            kinds = {
                step.kind for step in self._state.trace_log.restorable.steps if not step.sealed
            }
            self._had_a_process |= (
                bool(kinds & {"start", "serve"}) or await ready.sandbox.has_orphans()
            )
        except BaseException:
            transcript.end("error")
            raise
        transcript.end(turn.status, turn.duration_ms / 1000)
        if turn.status == "aborted":
            # No check can make up for an agent that ran out of time.
            self._state.calls.expire()
            await asyncio.Future()
        return Reply(
            text=transcript.final_message or turn.text,
            error="the recorded turn failed" if turn.status == "error" else None,
            usage=Usage(**dict(turn.usage)) if turn.usage else None,
            cost_usd=turn.cost_usd,
            model=turn.model,
        )

    @cached_property
    def _lines(self) -> dict[object, list[dict[str, Any]]]:
        """The recorded transcript, by turn."""
        self._read("transcript.jsonl")
        lines: dict[object, list[dict[str, Any]]] = defaultdict(list)
        for line in self._stored.transcript(self.recorded):
            if isinstance(line.get("turn"), int):
                lines[line["turn"]].append(line)
        return lines

    def _turn(self, number: int, prompt: str) -> TurnRecord:
        if number > len(self.recorded.turns):
            raise unfaithful(f"the eval takes a turn {number}, which it did not have")
        turn, error = self.recorded.turns[number - 1], self.recorded.error
        said = self._state.run.redactor.text(prompt).encode(errors="replace")
        if said != self._read(f"turns/{number}.prompt.txt"):
            raise unfaithful(f"the prompt of turn {number} has changed")
        if not turn.is_whole and not (
            turn.status == "aborted" and error and error.kind == "timeout"
        ):
            raise unfaithful(f"turn {number} was cut off, or its patch was cut short or masked")
        return turn

    def _read(self, name: str) -> bytes:
        content = self._stored.read(f"{self.recorded.folder}/{name}")
        if content is None:
            raise unfaithful(f"its {name} was not kept")
        return content

    async def _apply(self, ready: ReadySandbox, number: int) -> None:
        patch = self._read(f"turns/{number}.patch")
        done = await ready.sandbox.exec(_APPLY, env=_NO_REPOSITORY, stdin=patch) if patch else None
        if done and done.exit_code:
            cause = one_line(done.stderr.decode(errors="replace"))
            raise unfaithful(f"its changes no longer apply ({cause})")


def lacking(what: str) -> ReevalError:
    return unfaithful(f"the agent also left {one_line(what.rstrip('/'))}, which no patch holds")


def unfaithful(why: str) -> ReevalError:
    message = f"not regraded, as {why}. Run it again with its agent to score it."
    return ReevalError(Code.NOT_RESTORABLE, message)
