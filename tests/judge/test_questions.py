import json

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.judge.options import FakeJudge, JudgeOptions, State
from pytest_reeval.judge.questions import (
    AnalysisOptions,
    FakeAnalysis,
    Question,
    QuestionOptions,
    Questions,
)
from pytest_reeval.spec.declared import Declared
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS


class Marker(Declared):
    questions: Questions = ()
    question: QuestionOptions | None = None


def resolve(entry=None, question=None, analysis=None, judge=None):
    return Question("Q?", **entry or {}).resolved(
        QuestionOptions(**question or {}),
        AnalysisOptions(**analysis or {}),
        JudgeOptions(**judge or {}),
    )


def test_an_entry_is_a_string_data_or_a_question():
    entries = ["A?", {"question": "B?", "across": "harness"}, Question("C?", choices=["y", "n"])]
    assert [(q.question, q.across, q.choices) for q in Marker(questions=entries).questions] == [
        ("A?", None, None),
        ("B?", ("harness",), None),
        ("C?", None, ("y", "n")),
    ]
    assert Marker(questions=[]).questions == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"questions": "Which?"}, r'questions in .* must be a list \(got "Which\?"\)'),
        ({"questions": [" "]}, r"questions\[0\].question in .* not empty"),
        ({"questions": [3]}, r"questions\[0\] in .* must be a mapping"),
        ({"questions": [{"across": "harness"}]}, r"questions\[0\].question in .* is missing"),
        ({"questions": ["Q?", {"question": "Q? "}]}, r'asks "Q\?" twice'),
        ({"question": {"across": "harness"}}, "Put across on an entry of questions"),
        ({"question": {"state": {"contents": ["a"]}}}, "question.state in .* cannot set contents"),
    ],
)
def test_a_bad_list_or_default_is_refused(options, message):
    with pytest.raises(ReevalError, match=message):
        Marker(**options)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"choises": ["a", "b"]}, 'Did you mean "choices"'),
        ({"diff": False}, 'Did you mean "state.diff"'),
        ({"across": "cell"}, r'must be "environment", "harness" or a list of both \(got "cell"\)'),
        ({"across": []}, "or a list of both"),
        ({"across": ["harness", "harness"]}, "or a list of both"),
        ({"choices": ["yes"]}, "two or more different answers"),
        ({"choices": ["yes", "yes"]}, "two or more different answers"),
        ({"choices": ["yes", ""]}, "two or more different answers"),
        ({"choices": [True, False]}, "two or more different answers"),
        ({"across": "harness", "choices": ["a", "b"]}, "sets both across and choices"),
        ({"state": {"contents": ["a.js"]}}, "workspaces are gone. Narrow state.diff"),
        ({"model": "typesafe-ai/jev-1.14.0"}, "is a decision model"),
        ({"model": "gemini"}, "needs a provider prefix"),
        ({"model": FakeJudge()}, r"or fake_analysis\(\)"),
    ],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(ReevalError, match=message):
        Marker(questions=[{"question": "Q?", **entry}])


def test_the_model_falls_back_from_entry_to_judge():
    levels = {
        name: {"model": f"openai/{name}"} for name in ("entry", "question", "analysis", "judge")
    }
    for name in list(levels):
        assert resolve(**levels).route(DEFAULT_GATEWAYS).model == name
        del levels[name]


@pytest.mark.parametrize("model", [None, "typesafe-ai/jev-1.14.0", FakeJudge()])
def test_a_judge_that_cannot_write_cannot_answer(model):
    question = resolve(judge={"model": model})
    with pytest.raises(ReevalError, match=r'"Q\?" needs a language model') as caught:
        question.route(DEFAULT_GATEWAYS)
    assert caught.value.code is Code.BAD_EVAL


def test_an_address_is_inherited_only_for_the_same_provider():
    local = {"model": "ollama/a", "base_url": "http://localhost:1"}
    assert resolve(judge=local).base_url == "http://localhost:1"
    assert resolve({"model": "ollama/b"}, analysis=local).base_url == "http://localhost:1"
    assert resolve({"model": "openai/b"}, analysis=local).base_url is None
    assert resolve({"base_url": "http://localhost:2"}, judge=local).base_url == "http://localhost:2"


def test_the_default_state_depends_on_across_and_is_merged_by_key():
    assert resolve().state == State(files=False, transcript=True, turns="all")
    assert resolve({"across": "harness"}).state == State(files=False, output=False, turns="all")
    defaults = QuestionOptions(state={"diff": ["src/"]}).over(QuestionOptions(artifacts=True))
    question = Question("Q?", across="harness", state={"output": True})
    merged = question.resolved(defaults, AnalysisOptions(), JudgeOptions(state={"task": False}))
    assert merged.state == State(files=False, diff=["src/"], turns="all")
    assert merged.artifacts is True


def test_a_question_must_show_something():
    blind = {"across": "harness", "state": {"task": False}}
    with pytest.raises(ReevalError, match="shows the model nothing"):
        resolve(blind, {"state": {"diff": False}})
    assert resolve(blind, {"state": {"diff": False}, "artifacts": ["home"]}).artifacts == ("home",)


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"model": "openai/m", "gateway": "vercel", "across": ["harness", "environment"]},
        {"model": FakeAnalysis(vote="no"), "choices": ["yes", "no"], "artifacts": ["home"]},
        {"model": "x/m", "base_url": "http://h.test", "state": {"checks": ["a"], "diff": ["b"]}},
    ],
)
def test_a_resolved_question_travels_as_json(entry):
    question = resolve(entry)
    assert Question.model_validate(json.loads(question.model_dump_json())) == question


def test_a_vote_needs_two_of_each_factor():
    both = Question("Q?", across=["environment", "harness"])
    assert both.lacks_pairs(harnesses=2, environments=2) is None
    assert "runs one harness" in both.lacks_pairs(harnesses=1, environments=2)
    assert "Add a compare" in both.lacks_pairs(harnesses=2, environments=1)
    assert Question("Q?").lacks_pairs(harnesses=1, environments=1) is None


def test_a_transcript_gives_harnesses_away():
    tools = {"state": {"transcript": "tools"}}
    assert "not blind" in resolve({"across": "harness"}, tools).warning
    assert resolve({"across": "environment"}, tools).warning is None
    assert resolve({"across": "harness"}).warning is None
