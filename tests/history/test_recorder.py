"""A real run's part in its history."""

import json
import subprocess
import sys
import time

import pytest

EVAL = """
async def test_greets(c):
    await c.send("Greet")
    assert await c.has_file("greet.txt", "{}"), "greets"
"""


def recorded(project, folder="evals/.history"):
    return [path.stem for path in (project.root / folder).glob("*.json")]


@pytest.mark.parametrize("workers", [[], ["-n2"]], ids=["one process", "xdist"])
def test_a_run_on_github(project, commit, reeval, monkeypatch, tmp_path, workers):
    project.evals(EVAL.format("Hello"))
    sha = commit()
    project.evals(EVAL.format("Ahoy"))
    for name in ("CI", "GITHUB_ACTIONS"):
        monkeypatch.setenv(name, "true")
    for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
        monkeypatch.setenv(name, str(tmp_path / name))

    result = project.run(*workers)

    id = result.record["runId"]
    assert result.code == 1
    assert [result.record[key] for key in ("gitSha", "gitBranch", "gitDirty")] == [
        sha,
        "main",
        True,
    ]
    assert recorded(project) == [id]
    assert (tmp_path / "GITHUB_OUTPUT").read_text() == f"run-id={id}\n"
    assert (tmp_path / "GITHUB_STEP_SUMMARY").read_text().count("# Run") == 1
    assert "\n::error file=test_e.py,title=test_e.py%3A%3Atest_greets::failed: greets" in result.out
    assert reeval("checkout", id, tmp_path / "copy").code == 0
    assert "Ahoy" in (tmp_path / "copy/test_e.py").read_text()


@pytest.mark.parametrize(
    ("mode", "ci", "flags", "count"),
    [
        ("ci", "", [], 0),
        ("always", "", [], 1),
        ("manual", "1", [], 0),
        ("manual", "", ["--reeval-record"], 1),
    ],
)
def test_when_a_run_records_itself(project, monkeypatch, mode, ci, flags, count):
    config = (project.root / "reeval.yaml").read_text()
    project.config(f"{config}record: {mode}\nhistory: {{dir: kept, artifacts: none}}")
    project.evals(EVAL.format("Hello"))
    monkeypatch.setenv("CI", ci)
    assert project.run(*flags).code == 0
    assert len(recorded(project, "kept")) == count
    assert not list(project.root.glob("kept/**/transcript.jsonl"))


def test_an_uncommitted_secret_is_written_nowhere(project, commit):
    value = "q7Zp2Lx9Vw4Rt8Km"
    mark = '@pytest.mark.reeval(env={"DEPLOY": secret(hosts=["example.com"])})'
    project.evals(mark + EVAL.format("Hello"))
    commit()
    project.write(".env", f"DEPLOY={value}\n")
    result = project.run("--reeval-record")
    assert (result.code, len(recorded(project))) == (0, 1)
    assert "(in .env): the value of DEPLOY" in " ".join(result.out.split())
    written = [*project.root.glob(".reeval/**/*.*"), *project.root.glob("evals/**/*.*")]
    assert not [path for path in written if path.is_file() and value.encode() in path.read_bytes()]


def test_a_run_is_live_until_it_is_killed(project, reeval):
    project.evals(
        """
        @pytest.mark.reeval(runs=2)
        async def test_waits(c):
            await asyncio.sleep(600 * (c.n - 1))
            assert c.n
        """
    )

    def status():
        data = json.loads(reeval("status", "--json").out)["data"] or {}
        return data.get("state"), data.get("attempts"), data.get("planned")

    with subprocess.Popen([sys.executable, "-m", "pytest"], stdout=subprocess.DEVNULL) as run:
        try:
            while status() != ("live", 1, 2):
                assert run.poll() is None
                time.sleep(0.1)
        finally:
            run.kill()
    assert status() == ("killed", 1, 2)
