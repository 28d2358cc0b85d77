"""A harness as the judge."""

import json

from pytest_reeval.testing import ScriptedModel

ANSWER = json.dumps({"reason": "It greets.", "score": 0.9})
EVAL = """
@pytest.mark.reeval(environment=Environment("e", files={"seed.txt": ""}))
async def test_greets(c):
    await c.send("Greet.")
    assert await c.judge("Does it greet?")
"""


def configure(project, judge, sandbox="fake", **options):
    harness = {"kind": "fake", "text": "Ahoy"}
    config = {"harness": harness, "judge": {"model": judge}}
    project.config(json.dumps(config | {"sandbox": {"kind": sandbox, **options}}))
    project.evals(EVAL)


def test_claude_code_judges_in_an_empty_sandbox(project, docker_engine):
    steps = [{"exec": "echo files: $(ls)."}, {"reply": f"```json\n{ANSWER}\n```"}]
    with ScriptedModel([steps]) as model:
        judge = {"kind": "claude-code", "model": "claude-haiku-4-5", "base_url": model.url}
        configure(project, judge, sandbox="docker", workdir="/var/lib/apt")
        result = project.run()

    (judgement,) = result.attempt["judgements"]
    assert (result.code, judgement["score"]) == (0, 0.9)
    assert judgement["model"] == "claude-code:claude-haiku-4-5"
    assert result.attempt["judgeCostUsd"] > result.attempt["costUsd"] == 0
    assert all(text in model.requests[-1].text for text in ("Ahoy", "Does it greet?", "files: ."))


def test_a_reply_with_no_answer_is_retried_and_then_an_infra_error(project):
    with ScriptedModel([[{"reply": f"I would say {ANSWER}"}]]) as model:
        configure(project, {"kind": "model", "model": "openai/gpt-5.5", "base_url": model.url})
        result = project.run("--reeval-allow-unsandboxed")

    assert (result.code, result.attempt["error"]["code"]) == (3, "JUDGE_FAILED")
    assert "is not JSON: I would say" in result.attempt["error"]["message"]
    assert len(model.requests) == 2


def test_a_harness_whose_model_takes_less_is_shown_less(project):
    with ScriptedModel([[{"reply": ANSWER}]]) as model:
        model.fail(413, times=1)
        configure(project, {"kind": "model", "model": "openai/gpt-5.5", "base_url": model.url})
        project.evals(EVAL.replace('greet?"', 'greet?", on="Ahoy " * 30_000'))
        result = project.run("--reeval-allow-unsandboxed")

    assert result.code == 0
    assert ["too large to show" in request.text for request in model.requests] == [False, True]


def test_it_needs_isolation_and_a_key(project):
    configure(project, {"kind": "claude-code", "model": "claude-haiku-4-5"})

    unsandboxed, keyless = project.run(), project.run("--reeval-allow-unsandboxed")

    assert (unsandboxed.code, keyless.code) == (2, 2)
    assert "would run claude-code:claude-haiku-4-5 on the fake sandbox" in unsandboxed.out
    assert "ANTHROPIC_API_KEY (for the judge claude-code:claude-haiku-4-5)" in keyless.out
