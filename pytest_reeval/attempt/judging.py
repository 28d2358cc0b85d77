"""Showing an attempt's work to a judge, and keeping what it was shown."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pytest_reeval.attempt.api.turn import Turn
from pytest_reeval.attempt.cut_text import CutText
from pytest_reeval.attempt.evidence import Evidence, ExecResult, Verdict
from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.harness.base import Harness
from pytest_reeval.judge.agent import recipe_for
from pytest_reeval.judge.evidence import NOT_GIVEN, CommandEvidence, TurnEvidence, gather, reads
from pytest_reeval.judge.fit import fit
from pytest_reeval.judge.judge import judge
from pytest_reeval.judge.options import JudgeOptions, Shown, State
from pytest_reeval.judge.prompt import MAX_CHARACTERS, TooLarge, size_of
from pytest_reeval.models.meter import Meter
from pytest_reeval.plan.validation import require_isolation
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.results.record import Judgement
from pytest_reeval.sandbox.diff import TOOL_FOLDER, Diff
from pytest_reeval.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

LEAST_SHOWN = 8_000
"""A model that takes fewer characters of evidence than this is of no use as a judge."""


class Judging:
    def __init__(self, state: AttemptState) -> None:
        self.inputs: list[dict[str, Any]] = []

        self.answered: list[tuple[object, Judgement]] = []
        """Each judgement, after all that it was made from."""

        self._state = state

    @property
    def judgements(self) -> list[Judgement]:
        return [judgement for _, judgement in self.answered]

    async def judge(
        self, question: str, on: object, options: JudgeOptions, artifacts: bool | Sequence[str]
    ) -> Verdict:
        state = self._state
        ready = await state.ready()
        if state.replay:
            paths, is_wanted = reads(options.state.contents)
            for path in paths:
                state.replay.check_read(ready, path)
            if is_wanted:
                state.replay.check_unread(
                    lambda path: not TOOL_FOLDER.match(path) and is_wanted(path)
                )
        everything = await self._gather(options.state, on, ready.sandbox)
        images = self._images(artifacts)
        given: dict[str, Any] = {"question": question, "model": options.name, "state": None}
        self.inputs.append(given := given | {"artifacts": list(images)})
        state.show_step(f"judging: {question}")
        given["state"] = await asyncio.to_thread(fit, everything, MAX_CHARACTERS)
        first = given | {"threshold": options.threshold}
        known = state.replay.judgement_on(first) if state.replay else None
        judgement = known or await self._ask(given, everything, images, options)
        self.answered.append((first, judgement))
        verdict = Verdict(**judgement.model_dump(exclude={"served_model", "retries"}))
        state.trace("judge", verdict.explain())
        return verdict

    async def _ask(
        self,
        given: dict[str, Any],
        everything: Shown,
        images: dict[str, bytes],
        options: JudgeOptions,
    ) -> Judgement:
        state, question, limit = self._state, given["question"], MAX_CHARACTERS
        while True:
            shown = given["state"]
            try:
                answer = await judge(
                    state.run.redactor.of_work.json(question),
                    shown,
                    images=images,
                    options=options,
                    route=options.route(state.run.project.gateways),
                    host=state.run.host,
                    meter=state.judge_meter,
                    trace=state.trace,
                    open_sandbox=self._open_sandbox,
                )
                return Judgement(question=question, threshold=options.threshold, **vars(answer))
            except TooLarge as error:
                # Only its provider knows how many characters a model takes.
                if (limit := min(limit, size_of(shown)) // 2) < LEAST_SHOWN // 2:
                    raise ReevalError(Code.JUDGE_FAILED, error.message) from None
                state.trace("judge", f"too large, so trying again with {limit:,} characters")
                given["state"] = await asyncio.to_thread(fit, everything, limit)

    async def show(self, wanted: State, on: object, sandbox: Sandbox | None) -> Shown:
        return await asyncio.to_thread(fit, await self._gather(wanted, on, sandbox), MAX_CHARACTERS)

    async def _gather(self, wanted: State, on: object, sandbox: Sandbox | None) -> Shown:
        state = self._state
        turns = state.conversation.turns
        if isinstance(on, Turn):
            turns, on = turns[: on.number], NOT_GIVEN
        elif isinstance(on, ExecResult):
            on = "".join(printed.ends for printed in on.printed)
        elif isinstance(on, Evidence):
            on = on.explain()
        elif isinstance(on, CutText):
            on = str(on)
        evidence = [TurnEvidence(t.prompt, t.text, Diff(), t.transcript) for t in turns]
        if turns and (wanted.files or wanted.diff):
            evidence[-1] = replace(evidence[-1], diff=await turns[-1].diff.load())
        shown = await gather(
            wanted,
            turns=evidence,
            on=on,
            commands=[
                CommandEvidence(ran.command, ran.exit_code, ran.stdout, ran.stderr)
                for _, ran in state.trace_log.commands
            ],
            sandbox=sandbox,
        )
        return await asyncio.to_thread(state.run.redactor.of_work.json, shown)

    async def _open_sandbox(self, judge: Harness, meter: Meter) -> ReadySandbox:
        state, project = self._state, self._state.run.project
        try:
            require_isolation(project, judge, state.cell, "judge()")
        except ReevalError as error:
            raise ReevalError(Code.MISUSE, error.message) from None
        with state.calls.clock.paused():
            recipe = recipe_for(judge, state.cell.recipe, project.gateways)
            return await (await state.ready()).another(recipe, meter)

    def _images(self, wanted: bool | Sequence[str]) -> dict[str, bytes]:
        captures = self._state.captures
        if isinstance(wanted, bool):
            return dict(captures) if wanted else {}
        for name in wanted:
            if name not in captures:
                message = f'artifacts names no capture: "{name}". {suggest(name, captures)}'
                raise ReevalError(Code.MISUSE, message)
        return {name: captures[name] for name in wanted}
