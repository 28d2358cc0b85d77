"""init, doctor, image build, clean, report and capabilities, as a new user meets them."""

import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from pytest_reeval.cli.main import COMMANDS, main
from pytest_reeval.spec.errors import Code, WarningCode

KEY = "sk-test-Zq81mVx04LpT7hRw"
EVAL = "async def test_a(c):\n    assert await c.exec('true')\n"
REAL = "harness: {kind: claude-code, model: claude-sonnet-4-5}\n"


def test_init_makes_a_project_that_runs_and_is_sound(project, ask):
    (project.root / "reeval.yaml").unlink()

    code, envelope = ask("init")

    assert (code, envelope["data"]["harness"]) == (0, "fake")
    assert "budget:" in (project.root / "reeval.yaml").read_text()
    assert ask("doctor")[0] == 0
    assert project.run("-m", "smoke").code == 0
    assert "unsound" not in (validated := project.run("--reeval-profile=validate")).out
    assert validated.outcomes == {"passed": 1, "xfailed": 2}


def test_init_overwrites_nothing_and_adds_only_missing_ignores(project, ask):
    project.write("evals/test_greet.py", "# mine")
    (project.root / ".gitignore").write_bytes(b"\xef\xbb\xbf.env\r\n/.reeval")
    before = (project.root / "reeval.yaml").read_text()

    assert ask("init")[1]["data"]["created"] == []
    assert ask("init")[1]["data"]["ignored"] == []

    assert (project.root / "reeval.yaml").read_text() == before
    assert (project.root / "evals/test_greet.py").read_text() == "# mine"
    ignores = (project.root / ".gitignore").read_bytes()
    assert ignores == b"\xef\xbb\xbf.env\r\n/.reeval\r\n.env.local\r\n"


def test_init_picks_the_agent_whose_key_is_set(project, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    assert ask("init", "new project")[0] == 0

    assert "kind: codex" in (project.root / "new project/reeval.yaml").read_text()


def test_doctor_gives_each_problem_with_its_fix(project, ask, monkeypatch):
    project.config(REAL + "env: {DB_PASSWORD: {kind: secret, expose: true}}")
    project.evals(EVAL)
    project.write(".env.local", "OTHER=1")
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.root}/no.sock")

    code, envelope = ask("doctor")

    failed = {c["check"]: c for c in envelope["data"]["checks"] if c["status"] == "fail"}
    assert (code, envelope["ok"]) == (1, False)
    assert failed.keys() == {"key", "secret", "sandbox", "ignores"}
    assert "ANTHROPIC_API_KEY" in failed["key"]["message"]
    assert all(check["fix"] for check in failed.values())
    assert not (project.root / ".reeval").exists()


@pytest.mark.parametrize(
    ("config", "source", "problem"),
    [
        ("harnesses: []", EVAL, 'unknown option "harnesses"'),
        ("harnesses: []", "", 'unknown option "harnesses"'),
        (REAL, "import no_such_module", "no_such_module"),
        (REAL, "", "no eval was found"),
    ],
)
def test_doctor_finds_what_stops_the_plan(project, ask, config, source, problem):
    project.config(config)
    project.evals(source)

    code, envelope = ask("doctor")

    assert code == 1
    assert problem in str([check["message"] for check in envelope["data"]["checks"]])


def test_image_build_needs_no_key_and_a_failed_step_exits_3(project, ask, docker_engine):
    project.config(REAL)
    project.evals(EVAL)
    code, envelope = ask("image", "build")
    (image,) = envelope["data"]["images"].values()
    assert code == 0
    assert docker_engine.inspect_image(image)

    project.config(REAL + "sandbox: {kind: docker, install: [exit 7]}")
    code, envelope = ask("image", "build")
    assert (code, envelope["errors"][0]["code"]) == (3, "IMAGE_CONFIG")


def test_clean_removes_debug_data_and_never_a_record(project, ask, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.root}/no.sock")
    project.evals(EVAL)
    first, second = (project.run().record["runId"] for _ in range(2))

    assert ask("clean")[1]["data"]["debug"] == []
    assert ask("clean", "--keep", "1")[1]["data"]["debug"] == [first]

    assert [path.name for path in project.root.glob(".reeval/debug/*")] == [second]
    assert len(project.records()) == 2
    assert ask("clean", "--images")[1]["errors"][0]["code"] == "ENGINE_UNAVAILABLE"


def test_report_bundles_failures_without_secrets_or_the_projects_path(project, ask, monkeypatch):
    project.evals(
        f"async def test_a(c):\n    assert await c.exec('echo {KEY[3:]} {project.root}; false')"
    )
    assert project.run().code == 1
    # Set only now, so that the run's own files hold the value.
    monkeypatch.setenv("LATE_TOKEN", KEY[3:])

    code, envelope = ask("report")

    with tarfile.open(project.root / envelope["data"]["path"]) as bundle:
        files = {member.name: bundle.extractfile(member).read().decode() for member in bundle}
    assert code == 0
    assert "[REDACTED] <project>" in files["reeval-report/attempts/1/debug.log"]
    assert not any(KEY[8:] in text or str(project.root) in text for text in files.values())


def test_capabilities_lists_every_command_and_code(ask):
    data = ask("capabilities")[1]["data"]

    assert [command["name"] for command in data["commands"]] == list(COMMANDS)
    assert {row["code"] for row in data["exitCodes"]} == {0, 1, 2, 3, 130, 143}
    assert {row["code"]: row["retryable"] for row in data["errorCodes"]} == {
        code.name: code.retryable for code in Code
    }
    assert len(data["warningCodes"]) == len(WarningCode)


@pytest.mark.parametrize("words", [["frob"], ["image", "frob"], ["clean", "--keep"]])
def test_a_bad_command_line_is_an_envelope_too(ask, words):
    code, envelope = ask(*words)

    assert (code, envelope["ok"], len(envelope["errors"])) == (2, False, 1)


@pytest.mark.parametrize("words", [["--version"], ["show", "--help"]])
def test_help_stays_out_of_the_envelope(ask, words):
    assert ask(*words) == (0, {"ok": True, "data": None, "errors": [], "warnings": []})


def test_a_fault_of_our_own_is_an_envelope_too(monkeypatch, capsys):
    monkeypatch.setitem(COMMANDS, "show", ("no_such_module:show", ""))

    assert main(["show", "--json"]) == 3

    (error,) = json.loads(capsys.readouterr().out)["errors"]
    assert (error["code"], "no_such_module" in error["message"]) == ("INTERNAL", True)


def test_the_docs_list_every_command():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text(encoding="utf-8")

    assert re.findall(r"^\| \[`([\w-]+)`\]", page, re.MULTILINE) == list(COMMANDS)
