"""The real Claude Code CLI, in a real container, against the scripted model."""

import json

import pytest

from pytest_reeval.testing import ScriptedModel

KEY = "sk-test-Zq81mVx04LpT7hRw"

EVAL = """
@pytest.mark.smoke
async def test_greets(c: Attempt):
    first = await c.send("Create greet.js exporting greet(name).")
    assert first.edited("greet.js")
    second = await c.send("Now run it.")
    assert second.ran("node")
    assert not second.edited()
    assert await c.has_file("greet.js", "Ahoy"), "uses the house greeting"
    assert await c.judge("Is the final message accurate?")
    assert c.stayed_within(tokens=100_000, usd=1)

def test_ordinary():
    raise AssertionError("not selected")
"""


@pytest.fixture
def run_smoke(project, docker_engine, monkeypatch):
    def run(greeting, key):
        script = [
            [{"write": {"greet.js": f"console.log('{greeting}')"}}, {"reply": "Written."}],
            [{"exec": "node greet.js; env"}, {"reply": "It runs."}],
        ]
        with ScriptedModel(script, key=KEY) as model:
            project.config(f"""
                harness: {{kind: claude-code, model: claude-sonnet-4-5, base_url: "{model.url}"}}
                judge: {{model: anthropic/claude-haiku-4-5, base_url: "{model.url}"}}
            """)
            project.evals(EVAL)
            monkeypatch.setenv("ANTHROPIC_API_KEY", key)
            return project.run("-m", "smoke")

    return run


def test_a_right_answer_exits_0(project, run_smoke):
    result = run_smoke("Ahoy", KEY)

    assert result.code == 0
    assert result.outcomes == {"passed": 1, "deselected": 1}
    attempt = result.attempt
    assert [turn["text"] for turn in attempt["turns"]] == ["Written.", "It runs."]
    assert attempt["usage"]["output"] > 0
    assert attempt["costUsd"] > 0
    assert attempt["judgeCostUsd"] > 0
    folder = project.folder(result, attempt)
    assert "+console.log('Ahoy')" in (folder / "diff.patch").read_text()
    assert json.loads((folder / "judge-input.json").read_text())[0]["state"]["output"] == "It runs."
    transcript = (folder / "transcript.jsonl").read_text()
    assert "ANTHROPIC_API_KEY=" in transcript
    assert KEY not in transcript


def test_a_wrong_answer_exits_1(run_smoke):
    result = run_smoke("Hello", KEY)

    assert result.code == 1
    assert "greet.js lacks 'Ahoy'" in result.out
    assert result.attempt["error"]["kind"] == "assertion"


def test_a_rejected_key_exits_3(run_smoke):
    result = run_smoke("Ahoy", "sk-test-not-the-right-key-7Hq2")

    assert result.code == 3
    assert "infra error: the API rejected ANTHROPIC_API_KEY" in result.out
    assert result.cells[0]["passRate"] is None
