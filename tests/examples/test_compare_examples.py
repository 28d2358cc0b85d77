"""The examples of compares, budgets and proofs, each run as its docstring says."""

import subprocess


def test_skill_lift(example):
    result = example("skill_lift").run()

    assert result.code == 0
    (family,) = result.record["families"]
    assert family["cells"][1]["lift"]["verdict"] == "helped"
    assert "differs by: + skill changelog" in result.out
    assert "told the arms apart: files it under Unreleased" in result.out


def test_pull_request(example, monkeypatch):
    project = example("pull_request")
    subprocess.run(["sh", project.root / "make_demo.sh"], check=True)

    result = project.run()
    assert result.code == 1
    assert "head made it worse: -100 points" in result.out
    assert "differs by: workspace main -> rename" in result.out
    assert "same tree" not in result.out

    subprocess.run(["git", "-C", project.root / "demo", "tag", "v1", "main"], check=True)
    monkeypatch.setenv("HEAD_REF", "v1")
    result = project.run()
    assert result.code == 0
    assert "base and head start from the same tree" in result.record["notes"][0]


def test_budget(example):
    project = example("budget")

    within = project.run()
    assert within.code == 0
    assert 0 < within.record["summary"]["costUsd"] < 0.01
    assert "at concurrency" in project.run("--reeval-dry-run").out
    assert project.run("--reeval-profile=nightly").code == 2
    capped = project.run("--reeval-budget-usd=0.01")
    assert (capped.code, capped.record["status"]) == (1, "budget")


def test_oracle_and_canary(example):
    project = example("oracle_and_canary")

    result = project.run("--reeval-profile=validate")
    assert result.code == 0
    assert "test_fixes_the_mean sound" in " ".join(result.out.split())

    source = (project.root / "test_fix.py").read_text()
    project.write(
        "test_fix.py", source[: source.index('    assert await sealed.exec("python3 hid')]
    )
    result = project.run("--reeval-profile=validate")
    assert result.code == 1
    assert "the cheat hard-codes passed" in result.out
