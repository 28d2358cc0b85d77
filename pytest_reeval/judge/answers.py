"""Put a question to its model: of one attempt, or as a vote between two."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pytest_reeval.egress.meter import Meter
from pytest_reeval.judge.client import consult
from pytest_reeval.judge.options import Shown
from pytest_reeval.judge.prompt import Images, Prompt
from pytest_reeval.judge.questions import FakeAnalysis, Question
from pytest_reeval.spec.host import Host
from pytest_reeval.spec.models import Route

_ASK = """\
You study the work of a coding agent. Answer the question at the end of the message from the \
evidence alone. Give your reason in a sentence or two, then a short answer."""

_VOTE = """\
You compare two attempts by coding agents at one task, labelled A and B. Their order means \
nothing, and neither does their length. Answer the question at the end of the message from the \
evidence alone. Give your reason in a sentence or two, then the answer: "A", "B", or "tie" if \
neither is clearly ahead."""


@dataclass(frozen=True)
class Response:
    answer: str
    reason: str


@dataclass(frozen=True)
class Vote:
    winner: Literal["a", "b", "tie", "split"]
    reasons: tuple[str, str]
    """With `a` labelled A, and then with `b` labelled A."""


async def ask(
    question: Question,
    shown: Shown,
    images: Images,
    *,
    route: Route | None,
    host: Host,
    meter: Meter,
) -> Response:
    """Ask a resolved question of one attempt."""
    if isinstance(fake := question.model, FakeAnalysis):
        choices = question.choices or (fake.note,)
        return Response(fake.vote if fake.vote in choices else choices[0], fake.note)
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
    """Ask a resolved question of a pair, blind and in both orders, as models favour a position."""
    sides: list[tuple[Literal["a", "b"], Shown, Images]] = [
        ("a", a, images[0]),
        ("b", b, images[1]),
    ]
    picked, reasons = set(), []
    for order in (sides, sides[::-1]):
        names, states, pictures = zip(*order, strict=True)
        if isinstance(fake := question.model, FakeAnalysis):
            response = Response(_fake_vote(fake, states), fake.note)
        else:
            labelled = _labelled(states), _labelled(pictures)
            prompt = _prompt(_VOTE, question, *labelled, ("A", "B", "tie"))
            response = await _respond(prompt, route, host, meter)
        if response.answer != "tie":
            picked.add(names["AB".index(response.answer)])
        reasons.append(response.reason)
    winner = "split" if len(picked) == 2 else next(iter(picked), "tie")
    return Vote(winner, (reasons[0], reasons[1]))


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
) -> Prompt:
    answer = {"type": "string", "enum": list(choices)} if choices else {"type": "string"}
    return Prompt(
        role=role,
        question=question.question,
        shown=shown,
        images=images,
        reply_fields={"answer": answer},
    )


async def _respond(prompt: Prompt, route: Route | None, host: Host, meter: Meter) -> Response:
    assert route, "only a fake has no route"
    reply = await consult(prompt, route=route, host=host, meter=meter)
    return Response(reply.fields["answer"], reply.fields["reason"])
