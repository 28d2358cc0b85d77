"""A rate names each model that stood in, and mixed arms get no verdict."""

import json

import pytest

from pytest_reeval.history import comparison_text
from pytest_reeval.history.comparison import compare
from pytest_reeval.results.render import as_markdown, for_terminal
from pytest_reeval.testing import ScriptedModel
from pytest_reeval.testing.scripted.apis import anthropic, gemini

ASKED = {"models": ["big"]}
OTHER = {"models": ["small"], "other_models": ["small"]}
ALL, NONE = "." * 8, "F" * 8


def terminal(run):
    return " ".join(" ".join(line for line, _ in for_terminal(run, 100)).split())


@pytest.mark.parametrize("gate", [{"not_worse": True}, {"min_lift": 0.1}])
@pytest.mark.parametrize("arms", [(ALL, NONE), (NONE, ALL)])
@pytest.mark.parametrize("each", [(ASKED, OTHER), (OTHER, ASKED)])
def test_a_gate_on_mixed_arms_is_undecided(case, scored, gate, arms, each):
    run = scored(case(*arms, each=each, kind="none", **gate))

    variant = run.evals[0].cells[1]
    assert (variant.outcome, variant.gate_failure) == ("infra_error", None)
    assert (variant.lift.verdict, variant.lift.is_mixed) == ("can't tell yet", True)
    for text in (terminal(run), as_markdown(run)):
        assert all(said in text for said in ("8 answered by small", "no verdict", "undecided"))


def test_arms_that_one_other_model_answered_alone_are_compared(case, scored):
    run = scored(case(NONE, ALL, each=(OTHER, OTHER), kind="none", min_lift=0.1))

    assert (run.evals[0].outcome, run.evals[0].cells[1].lift.verdict) == ("pass", "helped")
    assert terminal(run).count("8 answered by small") == 2


def test_one_mixed_case_leaves_the_pooled_lift_without_a_verdict(case, scored):
    cases = [
        case(NONE, ALL, of=name, each=(ASKED, variant), kind="none", not_worse=True)
        for name, variant in (("a", ASKED), ("b", OTHER))
    ]

    (family,) = scored(*cases).families

    assert (family.outcome, family.cells[1].other_models) == ("infra_error", {"small": 8})


def test_a_long_summary_names_the_model_of_every_eval(case, scored):
    run = scored(*(case(".", name=f"t.py::t{n}", each=(OTHER,)) for n in range(25)))

    assert terminal(run).count("agent: 1 answered by small") == 25


@pytest.mark.parametrize(
    ("base", "head", "outcomes", "status", "verdict"),
    [
        (ASKED, OTHER, NONE, "undecided", "infra error"),
        (ASKED, OTHER, ALL, "undecided", "infra error"),
        (OTHER, ASKED, ALL, "can't compare", "nothing compared"),
        (OTHER, OTHER, NONE, "regressed", "fail"),
    ],
)
def test_runs_are_compared_only_on_one_model(case, scored, base, head, outcomes, status, verdict):
    old, new = scored(case(ALL, each=(base,))), scored(case(outcomes, each=(head,)))

    found = compare(old, new)

    assert ([change.status for change in found.changes], found.verdict) == ([status], verdict)
    assert "8 answered by small" in comparison_text.as_markdown(found)


COMPARE = """
house = Environment("house", rules="Say ahoy.")

@pytest.mark.reeval(runs=4)
@pytest.mark.compare(variants=[house], gate="not_worse")
async def test_e(c):
    assert (await c.send(f"Task {c.n}.")).text
"""


def test_claude_codes_fallback_is_named_and_keeps_a_run_from_passing(
    project, docker_engine, monkeypatch
):
    stream = anthropic.stream

    def refusing(request, response):
        is_refused = all(text in request.text for text in ("Say ahoy.", "Task 1."))
        for event in stream(request, response):
            if event["type"] == "message_start":
                event["message"]["model"] += "-20260101"
            if event["type"] == "message_delta" and is_refused and "fable" in request.model:
                why = {"type": "refusal", "category": "cyber"}
                event["delta"] |= {"stop_reason": "refusal", "stop_details": why}
            yield event

    monkeypatch.setattr(anthropic, "stream", refusing)
    project.evals(COMPARE)
    helper = {"prompt": "Help.", "description": "Helps", "model": "haiku"}
    helper |= {"subagent_type": "general-purpose", "run_in_background": False}
    when = {"Task 2.": [{"tool": {"name": "Agent", "input": helper}}], "Help.": []}
    with ScriptedModel([[]], when=when) as model:
        harness = {"kind": "claude-code", "model": "claude-fable-5-2", "base_url": model.url}
        config = {"harness": harness, "sandbox": {"kind": "docker"}, "budget": {"usd": 500}}
        project.config(json.dumps(config))
        result = project.run()
        regraded = project.run("--reeval-regrade=latest")

    assert any("haiku" in request.model for request in model.requests)
    for run in (result, regraded):
        assert (run.code, run.outcomes) == (3, {"passed": 7, "errors": 1})
        assert [cell["otherModels"] for cell in run.cells] == [{}, {"claude-opus-4-8-20260101": 1}]
        assert {attempt["outcome"] for attempt in run.attempts} == {"pass"}
        assert "1 answered by claude-opus-4-8-20260101" in run.out


def test_a_rerouted_gemini_is_named(project, docker_engine, monkeypatch):
    stream = gemini.stream

    def rerouted(request, response):
        served = "gemini-3.5-flash-lite" if response.calls else request.model
        return (event | {"modelVersion": served} for event in stream(request, response))

    monkeypatch.setattr(gemini, "stream", rerouted)
    project.evals('async def test_e(c):\n    assert (await c.send("go")).text')
    with ScriptedModel([[{"exec": "true"}]]) as model:
        harness = {"kind": "gemini", "model": "gemini-3.8-flash", "base_url": model.url}
        project.config(json.dumps({"harness": harness, "sandbox": {"kind": "docker"}}))
        result = project.run()

    assert result.attempt["models"] == ["gemini-3.5-flash-lite", "gemini-3.8-flash"]
    assert (result.code, "1 answered by gemini-3.5-flash-lite" in result.out) == (0, True)
