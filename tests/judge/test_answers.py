import re

import pytest

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.judge.answers import QuestionResponse, Vote, ask, vote
from pytest_reeval.judge.questions import FakeAnalysis, Question
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS

TIDY, MESSY = {"diff": "+tidy"}, {"diff": "+messy"}


@pytest.fixture
def put(provider, host, meter):
    def put(function, *evidence, model="openai/m", **entry):
        question = Question("Which?", model=model, base_url=provider.url, **entry)
        route = question.route(DEFAULT_GATEWAYS)
        return function(question, *evidence, route=route, host=host, meter=meter)

    return put


async def test_an_open_question_takes_any_answer_but_a_blank(provider, put):
    provider.says({"reason": "r", "answer": " "}).says({"reason": "It shows.", "answer": "A map."})
    assert await put(ask, TIDY, {}) == QuestionResponse("A map.", "It shows.")


async def test_choices_force_a_pick(provider, put):
    provider.says({"reason": "r", "answer": "maybe"})
    with pytest.raises(ReevalError, match=r"has no valid answer: .*maybe"):
        await put(ask, TIDY, {}, choices=["yes", "no"])
    schema = provider.requests[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["answer"]["enum"] == ["yes", "no"]


@pytest.mark.parametrize(
    ("straight", "swapped", "winner"),
    [
        ("A", "B", "a"),
        ("A", "tie", "a"),
        ("tie", "B", "a"),
        ("B", "A", "b"),
        ("B", "tie", "b"),
        ("tie", "A", "b"),
        ("tie", "tie", "tie"),
        ("A", "A", "split"),
        ("B", "B", "split"),
    ],
)
async def test_the_two_orders_are_combined(provider, put, straight, swapped, winner):
    provider.says({"reason": "1", "answer": straight}).says({"reason": "2", "answer": swapped})
    assert await put(vote, TIDY, MESSY) == Vote(winner, ("1", "2"))


async def test_the_orders_differ_only_in_which_side_is_which(provider, put):
    provider.says({"reason": "r", "answer": "tie"})
    await put(vote, TIDY, MESSY, ({"home": b"tidy"}, {"home": b"mess"}))
    await put(vote, MESSY, TIDY, ({"home": b"mess"}, {"home": b"tidy"}))

    first, second, third, fourth = (request.body for request in provider.requests)
    assert (first, second) == (fourth, third)
    label, image, *_, message = second["messages"][1]["content"]
    assert (label["text"], image["image_url"]["url"][-8:]) == ('Image "A: home":', "bWVzcw==")
    blocks = re.findall(r'name="(.*)">\n(.*)', message["text"])
    assert blocks == [("A: diff", "+messy"), ("B: diff", "+tidy")]


@pytest.mark.parametrize(
    ("given", "winner"),
    [("tie", "tie"), ("A", "split"), ("tidy", "a"), ("messy", "b"), ("+", "tie"), ("none", "tie")],
)
async def test_a_fake_votes_by_position_or_by_text(put, given, winner):
    assert (await put(vote, TIDY, MESSY, model=FakeAnalysis(vote=given))).winner == winner


async def test_a_fake_answers_with_its_note_or_a_choice(put):
    async def answer(fake, **entry):
        return (await put(ask, TIDY, {}, model={"kind": "fake-analysis", **fake}, **entry)).answer

    assert await answer({"note": "Fine."}) == "Fine."
    assert await answer({}, choices=["yes", "no"]) == "yes"
    assert await answer({"vote": "no"}, choices=["yes", "no"]) == "no"
