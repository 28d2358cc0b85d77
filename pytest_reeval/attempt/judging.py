"""Showing an attempt's work to a judge, and keeping what it was shown."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pytest_reeval.attempt.evidence import Evidence, ExecResult, Verdict
from pytest_reeval.attempt.turn import Turn
from pytest_reeval.egress.meter import Meter
from pytest_reeval.harness.base import Harness
from pytest_reeval.judge.agent import recipe_for
from pytest_reeval.judge.evidence import NOT_GIVEN, CommandEvidence, TurnEvidence, gather
from pytest_reeval.judge.judge import judge
from pytest_reeval.judge.options import JudgeOptions, Shown, State
from pytest_reeval.plan.vetting import require_isolation
from pytest_reeval.provision.site import Site
from pytest_reeval.results.record import Judgement
from pytest_reeval.sandbox.sandbox import Sandbox
from pytest_reeval.spec.errors import Code, ReevalError, suggest

if TYPE_CHECKING:
    from pytest_reeval.attempt.life import Life


class Judging:
    def __init__(self, life: Life) -> None:
        self.inputs: list[dict[str, Any]] = []
        self.judgements: list[Judgement] = []
        self._life = life

    async def judge(
        self, question: str, on: object, options: JudgeOptions, artifacts: bool | Sequence[str]
    ) -> Verdict:
        life = self._life
        shown = await self.show(options.state, on, (await life.site()).sandbox)
        images = self._images(artifacts)
        model = options.name
        self.inputs.append(
            {"question": question, "model": model, "state": shown, "artifacts": list(images)}
        )
        life.show_step(f"judging: {question}")
        answer = await judge(
            life.run.redactor.json(question),
            shown,
            images=images,
            options=options,
            route=options.route(life.run.project.gateways),
            host=life.run.host,
            meter=life.judge_meter,
            trace=life.trace,
            open_site=self._open_site,
        )
        judgement = Judgement(question=question, threshold=options.threshold, **vars(answer))
        self.judgements.append(judgement)
        verdict = Verdict(**judgement.model_dump(exclude={"served_model", "retries"}))
        life.trace("judge", verdict.explain())
        return verdict

    async def show(self, state: State, on: object, sandbox: Sandbox | None) -> Shown:
        life = self._life
        turns = life.conversation.turns
        if isinstance(on, Turn):
            turns, on = turns[: on.number], NOT_GIVEN
        elif isinstance(on, Evidence):
            on = on.stdout + on.stderr if isinstance(on, ExecResult) else on.explain()
        shown = await gather(
            state,
            turns=[TurnEvidence(t.prompt, t.text, t.diff, t.transcript) for t in turns],
            on=on,
            commands=[
                CommandEvidence(ran.command, ran.exit_code, ran.stdout, ran.stderr)
                for _, ran in life.journal.commands
            ],
            sandbox=sandbox,
        )
        return await asyncio.to_thread(life.run.redactor.json, shown)

    async def _open_site(self, judge: Harness, meter: Meter) -> Site:
        life, project = self._life, self._life.run.project
        try:
            require_isolation(project, judge, life.cell, "judge()")
        except ReevalError as error:
            raise ReevalError(Code.MISUSE, error.message) from None
        with life.calls.clock.paused():
            recipe = recipe_for(judge, life.cell.recipe, project.gateways)
            return await (await life.site()).another(recipe, meter)

    def _images(self, wanted: bool | Sequence[str]) -> dict[str, bytes]:
        captures = self._life.captures
        if isinstance(wanted, bool):
            return dict(captures) if wanted else {}
        for name in wanted:
            if name not in captures:
                message = f'artifacts names no capture: "{name}". {suggest(name, captures)}'
                raise ReevalError(Code.MISUSE, message)
        return {name: captures[name] for name in wanted}
