"""The turns of one attempt, and what each one changed."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_reeval.attempt.api.turn import Turn
from pytest_reeval.attempt.cut_text import CutText
from pytest_reeval.attempt.diffs import Diffs, TurnDiff
from pytest_reeval.attempt.steps import A_PROCESS
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line, plural
from pytest_reeval.harness.activity import tool_calls
from pytest_reeval.harness.base import Reply, Session
from pytest_reeval.harness.mcp_check import check_servers
from pytest_reeval.harness.transcript import Event, ToolCall, Transcript, TurnEnd, ends_of
from pytest_reeval.harness.turn import take_turn
from pytest_reeval.plan.project import is_on
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.sandbox.diff import TOOL_FOLDER, FileChange, Span
from pytest_reeval.sandbox.ignored import HOOK
from pytest_reeval.sandbox.supervisor.constants import CACHE_FOLDERS
from pytest_reeval.spec.values import show_seconds

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

MAX_UNRECORDED = 20

_A_LINK = b" 120000\n"
"""The mode of a symbolic link, in a patch."""

_OF_NO_ACCOUNT = re.compile(r"(^|/)\.git/(?!HEAD$|index$|objects/|refs/)")
"""What is in git's folder but is no commit and no staged change. Some agents keep notes there."""


class AttemptTurns:
    def __init__(self, state: AttemptState) -> None:
        self.turns: list[Turn] = []
        self.transcripts: list[Transcript] = []
        self.session: Session | None = None
        self.diffs = Diffs(state)
        self.spans = self.diffs.spans

        self.unrecorded: list[list[str] | None] = []
        """What each turn left that its patch does not hold. None for one that was cut off."""

        self._state = state
        self._speaking = asyncio.Lock()

    async def send(self, prompt: str, *, fresh: bool = False) -> Turn:
        state = self._state
        async with self._speaking:
            ready = await state.ready()
            if (fresh or self.session is None) and not state.replay:
                with state.calls.clock.paused():
                    if self.session is None:
                        await check_servers(ready, remote=state.cell.harness.real)
                    self.session = await state.cell.harness.start(
                        ready, n=state.n, trace=state.trace
                    )
            # In this order, as strays are quickly ruled out while nothing at all runs.
            had_orphans, before = await asyncio.gather(
                ready.sandbox.has_orphans(), ready.sandbox.mark()
            )
            keep_raw = is_on(ready.host.variables.get("REEVAL_RAW_TRANSCRIPT"))
            transcript = Transcript(keep_raw=keep_raw)
            state.trace("harness", f"turn {len(self.turns) + 1}: {one_line(prompt)}")
            reply, unrecorded, earlier = None, None, len(self.spans)
            try:
                reply = await self._take_turn(ready, prompt, transcript)
                await self._mark(ready, before)
                unrecorded = await self._unrecorded(ready, had_orphans=had_orphans)
            except BaseException:
                # A turn that was cut off is kept as far as it got.
                if len(self.spans) == earlier:
                    with suppress(ReevalError):
                        await self._mark(ready, before)
                raise
            finally:
                self._add(prompt, reply, transcript, range(earlier, len(self.spans)))
                self.unrecorded.append(unrecorded)
            return self.turns[-1]

    def note_read(self, path: str, content: bytes | None) -> None:
        """Keep what a check read, if the turns' patches alone may not give it."""
        trace_log = self._state.trace_log
        if self.turns and (
            any(step.kind != "write" for step in trace_log.restorable.steps)
            or any(self.unrecorded)
            or any(_A_LINK in span.diff.raw for span in self.spans)
        ):
            trace_log.read(path, len(self.turns), content)

    async def _take_turn(self, ready: ReadySandbox, prompt: str, transcript: Transcript) -> Reply:
        if replay := self._state.replay:
            return await replay.take_turn(ready, prompt, transcript)
        assert self.session
        return await take_turn(self.session, ready, self._state.agent_meter, prompt, transcript)

    async def _unrecorded(self, ready: ReadySandbox, *, had_orphans: bool) -> list[str]:
        if replay := self._state.replay:
            return replay.recorded.turns[len(self.turns)].unrecorded
        left_a_process = not had_orphans and await ready.sandbox.has_orphans()
        paths = (
            as_recorded(change).path.rstrip("/")
            for change in ready.sandbox.unmarked
            if not _OF_NO_ACCOUNT.search(change.path)
        )
        caches = {name.decode() for name in CACHE_FOLDERS}
        left = [path for path in dict.fromkeys(paths) if path.rpartition("/")[2] not in caches]
        return left[:MAX_UNRECORDED] + [A_PROCESS] * left_a_process

    async def _mark(self, ready: ReadySandbox, before: str) -> None:
        after, replay = await ready.sandbox.mark(), self._state.replay
        ignored = tuple(each for each in ready.sandbox.unmarked if not each.path.startswith("~/"))
        ignored = replay.ignored(len(self.turns)) if replay else ignored
        diff = replace(await ready.sandbox.diff([(before, after)]), ignored=ignored)
        self.spans.append(Span(before, after, diff, is_replayed=bool(replay)))

    def _for_checks(self, event: Event) -> Event:
        if isinstance(event, ToolCall) and (ends := ends_of(event.output)):
            return replace(event, output=CutText.of(ends[0], "", ends[1], self._output_was_cut))
        return event

    def _output_was_cut(self) -> ReevalError:
        code = Code.NOT_RESTORABLE if self._state.replay else Code.LIMIT_EXCEEDED
        message = "a check reads a tool's output that was too long to keep whole"
        return self._state.calls.note(ReevalError(code, message))

    def _add(self, prompt: str, reply: Reply | None, transcript: Transcript, spans: range) -> None:
        end = transcript.events[-1]
        assert isinstance(end, TurnEnd)
        reply = reply or Reply(text=transcript.final_message)
        turn = Turn(
            self._state,
            number=len(self.turns) + 1,
            prompt=prompt,
            text=reply.text,
            status=end.status,
            diff=TurnDiff(self.diffs, range(spans.stop)),
            changes=TurnDiff(self.diffs, spans),
            transcript=tuple(map(self._for_checks, transcript.events)),
            usage=reply.usage,
            cost_usd=reply.cost_usd,
            model=reply.model,
            duration=end.duration,
        )
        self.turns.append(turn)
        self.transcripts.append(transcript)
        calls = len(tool_calls(turn.transcript))
        self._state.trace(
            "harness",
            f"turn {turn.number} {turn.status} after {show_seconds(turn.duration)}: "
            f"{plural(calls, 'tool call')}, {plural(len(turn.changes.files), 'file')} changed",
        )


def as_recorded(ignored: FileChange) -> FileChange:
    """A tool's folder stands for all that changed in it, apart from git's hooks."""
    folder = None if HOOK.search(ignored.path) else TOOL_FOLDER.match(ignored.path)
    return FileChange.between(folder[0], "", "?") if folder else ignored
