"""An agent as the judge. Each question gets an empty sandbox, where the graded one never was."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Trace
from pytest_reeval.common.text import one_line
from pytest_reeval.harness.base import Harness
from pytest_reeval.harness.transcript import Transcript
from pytest_reeval.harness.turn import take_turn
from pytest_reeval.judge.client import ModelReply
from pytest_reeval.judge.prompt import JudgePrompt
from pytest_reeval.judge.wire import answer_from
from pytest_reeval.models.apis.base import Unusable
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.refusals import reason_for
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.provision.recipe import Recipe
from pytest_reeval.spec.environment import Environment
from pytest_reeval.spec.gateways import ModelGateway

MAX_RETRIES = 1
"""The agent has retried its provider already, so these are for replies that hold no answer."""


def recipe_for(judge: Harness, graded: Recipe, gateways: Sequence[ModelGateway]) -> Recipe:
    return replace(
        graded,
        environment=Environment.model_construct(name="judge"),
        layout=judge.layout,
        harness_name=judge.name,
        harness_layers=judge.layers(),
        routes=judge.routes(gateways),
    )


async def consult_agent(
    prompt: JudgePrompt,
    harness: Harness,
    open_sandbox: Callable[[Harness, Meter], Awaitable[ReadySandbox]],
    meter: Meter,
    trace: Trace,
) -> ModelReply:
    if prompt.images:
        message = f"{harness.name} cannot be shown artifacts as a judge. Use a model for that."
        raise ReevalError(Code.MISUSE, message)
    text = "\n\n".join([*prompt.texts(), "Use no tool, and reply with the JSON object alone."])
    ready = await open_sandbox(harness, meter)
    try:
        for retries in itertools.count():
            trace("judge", f"asking {harness.name} ({len(text):,} characters)")
            session = await harness.start(ready, n=1, trace=trace)
            try:
                reply = await take_turn(session, ready, meter, text, Transcript())
            except ReevalError as error:
                call = next((call for call in meter.calls if call.error is error), None)
                if call.was_too_large if call else reason_for(None, error.message) == "context":
                    raise _too_large(prompt, harness, error.message) from None
                if error.code is not Code.LIMIT_EXCEEDED:
                    raise
                # The limit was passed by the judge, and not by the agent that is graded.
                problem = error.message
                break
            if reply.error and reason_for(None, reply.error) == "context":
                raise _too_large(prompt, harness, reply.error)
            try:
                if reply.error is not None:
                    raise Unusable("is an error")
                return ModelReply(answer_from(reply.text, prompt), reply.model, retries)
            except Unusable as unusable:
                said = one_line(reply.error or reply.text, 2000)
                problem = f"the reply of {harness.name} {unusable}: {said}"
            if retries == MAX_RETRIES:
                break
    finally:
        await ready.close()
    raise ReevalError(Code.JUDGE_FAILED, f'no answer to "{prompt.question}": {problem}')


def _too_large(prompt: JudgePrompt, harness: Harness, error: str) -> ReevalError:
    return prompt.too_large(f"what {harness.name} can take ({one_line(error)})")
