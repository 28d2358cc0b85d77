"""The example skill, on the real Claude Code and Copilot, against both baselines."""

import pytest

from ..support import commit_all

pytestmark = pytest.mark.usefixtures("docker_engine")

AGENTS = ("claude-code:claude-sonnet-5-6", "copilot:anthropic/claude-sonnet-5-6")


def outcomes(result):
    return {
        (case["case"], *attempt["cell"].rsplit("/", 2)[:2]): attempt["outcome"]
        for case in result.record["evals"]
        for attempt in case["attempts"]
    }


def on_both(*expected):
    return {(case, agent, arm): outcome for case, arm, outcome in expected for agent in AGENTS}


def test_against_no_skill(example):
    result = example("skill_cases").run("--reeval-baseline=none", "--reeval-concurrency=4")

    assert outcomes(result) == on_both(
        ("refuses a late refund", "no-skill", "fail"),
        ("refuses a late refund", "candidate", "pass"),
        ("triggers on a refund", "candidate", "pass"),
        ("stays out of other questions", "candidate", "pass"),
    )
    assert result.code == 0
    assert [cell["lift"]["points"] for cell in result.cells if cell["lift"]] == [100, 100]


def test_against_the_previous_version(example):
    project = example("skill_cases")
    manifest = project.root / "skills/order-support/SKILL.md"
    current = manifest.read_text()
    manifest.write_text(current.replace("2.0.0", "1.0.0").replace("30 days", "90 days"))
    commit_all(project.root)
    manifest.write_text(current)

    result = project.run("--reeval-baseline=previous", "--reeval-concurrency=4", "-k", "not stays")

    assert outcomes(result) == on_both(
        ("refuses a late refund", "previous", "fail"),
        ("refuses a late refund", "candidate", "pass"),
        ("triggers on a refund", "previous", "pass"),
        ("triggers on a refund", "candidate", "pass"),
    )
    assert result.code == 0
    folders = [project.folder(result, a) for a in result.attempts if "triggers" in a["id"]]
    assert all("days_since_delivery" in (f / "transcript.jsonl").read_text() for f in folders)
