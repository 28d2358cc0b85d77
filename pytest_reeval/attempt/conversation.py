"""The turns of one attempt, and what each one changed."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from pytest_reeval.attempt.turn import Turn
from pytest_reeval.harness.activity import tool_calls
from pytest_reeval.harness.base import Reply, Session
from pytest_reeval.harness.mcp_check import check_servers
from pytest_reeval.harness.transcript import Transcript, TurnEnd
from pytest_reeval.harness.turn import take_turn
from pytest_reeval.plan.project import is_on
from pytest_reeval.provision.site import Site
from pytest_reeval.sandbox.diff import Diff
from pytest_reeval.spec.errors import ReevalError
from pytest_reeval.spec.text import one_line, plural
from pytest_reeval.spec.values import show_seconds

if TYPE_CHECKING:
    from pytest_reeval.attempt.life import Life


class Conversation:
    def __init__(self, life: Life) -> None:
        self.turns: list[Turn] = []
        self.transcripts: list[Transcript] = []
        self.session: Session | None = None

        self.spans: list[tuple[str, str]] = []
        """The workspace before and after each turn. What checks do between turns is in no diff."""

        self.unrecorded: list[list[str] | None] = []
        """What each turn left that its patch does not hold. None for one that was cut off."""

        self._life = life
        self._speaking = asyncio.Lock()

    async def send(self, prompt: str, *, fresh: bool = False) -> Turn:
        life = self._life
        async with self._speaking:
            site = await life.site()
            if (fresh or self.session is None) and not life.replay:
                with life.calls.clock.paused():
                    if self.session is None:
                        await check_servers(site, remote=life.cell.harness.real)
                    self.session = await life.cell.harness.start(site, n=life.n, trace=life.trace)
            # In this order, as strays are quickly ruled out while nothing at all runs.
            had_strays, before = await asyncio.gather(
                site.sandbox.has_strays(), site.sandbox.mark()
            )
            keep_raw = is_on(site.host.variables.get("REEVAL_RAW_TRANSCRIPT"))
            transcript = Transcript(keep_raw=keep_raw)
            life.trace("harness", f"turn {len(self.turns) + 1}: {one_line(prompt)}")
            reply, diffs, unrecorded = None, (Diff(), Diff()), None
            try:
                reply = await self._take_turn(site, prompt, transcript)
                diffs = await self._diffs(site, before)
                unrecorded = await self._unrecorded(site, had_strays=had_strays)
            except BaseException:
                # A turn that was cut off is kept as far as it got.
                with suppress(ReevalError):
                    diffs = await self._diffs(site, before)
                raise
            finally:
                self._add(prompt, reply, transcript, *diffs)
                self.unrecorded.append(unrecorded)
            return self.turns[-1]

    async def _take_turn(self, site: Site, prompt: str, transcript: Transcript) -> Reply:
        if replay := self._life.replay:
            return await replay.take_turn(site, prompt, transcript)
        assert self.session
        return await take_turn(self.session, site, self._life.agent_meter, prompt, transcript)

    async def _unrecorded(self, site: Site, *, had_strays: bool) -> list[str]:
        if replay := self._life.replay:
            return replay.recorded.turns[len(self.turns)].unrecorded
        left_a_process = not had_strays and await site.sandbox.has_strays()
        return site.sandbox.unmarked + ["a running process"] * left_a_process

    async def _diffs(self, site: Site, before: str) -> tuple[Diff, Diff]:
        spans = self.spans = [*self.spans[: len(self.turns)], (before, await site.sandbox.mark())]
        changes = await site.sandbox.diff(spans[-1:])
        return await site.sandbox.diff(spans) if len(spans) > 1 else changes, changes

    def _add(
        self, prompt: str, reply: Reply | None, transcript: Transcript, diff: Diff, changes: Diff
    ) -> None:
        end = transcript.events[-1]
        assert isinstance(end, TurnEnd)
        reply = reply or Reply(text=transcript.final_message)
        turn = Turn(
            self._life,
            number=len(self.turns) + 1,
            prompt=prompt,
            text=reply.text,
            status=end.status,
            diff=diff,
            changes=changes,
            transcript=tuple(transcript.events),
            usage=reply.usage,
            cost_usd=reply.cost_usd,
            model=reply.model,
            duration=end.duration,
        )
        self.turns.append(turn)
        self.transcripts.append(transcript)
        calls = len(tool_calls(turn.transcript))
        self._life.trace(
            "harness",
            f"turn {turn.number} {turn.status} after {show_seconds(turn.duration)}: "
            f"{plural(calls, 'tool call')}, {plural(len(changes.files), 'file')} changed",
        )
