"""Answers one of an eval's questions: about a single attempt, or as a vote between two."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pytest_reeval.common.host import Host
from pytest_reeval.judge.client import consult
from pytest_reeval.judge.options import Shown
from pytest_reeval.judge.prompt import Images, JudgePrompt
from pytest_reeval.judge.questions import FakeAnalysis, Question
from pytest_reeval.models.meter import Meter
from pytest_reeval.spec.models import Route

_ASK = """\
You study the work of a coding agent. Answer the question at the end of the message from the \
evidence alone. Give your reason in a sentence or two, then a short answer."""

_VOTE = """\
You compare two attempts by coding agents at one task, labelled A and B. Their order means \
nothing, and neither does their length. Answer the question at the end of the message from the \
evidence alone. Give your reason in a sentence or two, then the answer: "A", "B", or "tie" if \
neither is clearly ahead."""


Winner = Literal["a", "b", "tie", "split"]


@dataclass(frozen=True)
class QuestionResponse:
    answer: str
    reason: str


@dataclass(frozen=True)
class Vote:
    """The result of a vote. It is a `split` if the model's choice changed with the order."""

    winner: Winner
    reasons: tuple[str, str]
    """The model's reason with `a` labelled A, and then its reason with `b` labelled A."""


async def ask(
    question: Question,
    shown: Shown,
    images: Images,
    *,
    route: Route | None,
    host: Host,
    meter: Meter,
) -> QuestionResponse:
    """Ask a resolved question about one attempt."""
    if isinstance(fake := question.model, FakeAnalysis):
        choices = question.choices or (fake.note,)
        return QuestionResponse(fake.vote if fake.vote in choices else choices[0], fake.note)
    prompt = _prompt(_ASK, question, shown, images, question.choices)
    return await _respond(prompt, route, host, meter)


async def vote(
    question: Question,
    a: Shown,
    b: Shown,
    images: tuple[Images, Images] = ({}, {}),
    *,
    route: Route | None,
    host: Host,
    meter: Meter,
) -> Vote:
    """Ask a resolved question about a pair, blind and in both orders, as models favour a
    position."""

    async def respond(sides: Sequence[Shown], pictures: Sequence[Images]) -> QuestionResponse:
        if isinstance(fake := question.model, FakeAnalysis):
            return QuestionResponse(_fake_vote(fake, sides), fake.note)
        prompt = _prompt(_VOTE, question, _labelled(sides), _labelled(pictures), ("A", "B", "tie"))
        return await _respond(prompt, route, host, meter)

    straight = await respond((a, b), images)
    swapped = await respond((b, a), images[::-1])
    for_a = straight.answer == "A" or swapped.answer == "B"
    for_b = straight.answer == "B" or swapped.answer == "A"
    reasons = straight.reason, swapped.reason
    if for_a == for_b:
        return Vote("split" if for_a else "tie", reasons)
    return Vote("a" if for_a else "b", reasons)


def _labelled(sides: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        f"{label}: {key}": value
        for label, side in zip("AB", sides, strict=True)
        for key, value in side.items()
    }


def _fake_vote(fake: FakeAnalysis, states: Sequence[Shown]) -> str:
    if fake.vote.upper() in ("A", "B"):
        return fake.vote.upper()
    text = json.dumps(fake.vote)[1:-1]
    in_a, in_b = (text in json.dumps(state) for state in states)
    return "tie" if fake.vote == "tie" or in_a == in_b else "A" if in_a else "B"


def _prompt(
    role: str, question: Question, shown: Shown, images: Images, choices: Sequence[str] | None
) -> JudgePrompt:
    answer = {"type": "string", "enum": list(choices)} if choices else {"type": "string"}
    return JudgePrompt(
        role=role,
        question=question.question,
        shown=shown,
        images=images,
        reply_fields={"answer": answer},
    )


async def _respond(
    prompt: JudgePrompt, route: Route | None, host: Host, meter: Meter
) -> QuestionResponse:
    assert route, "only a fake has no route"
    reply = await consult(prompt, route=route, host=host, meter=meter)
    return QuestionResponse(reply.fields["answer"], reply.fields["reason"])
