import subprocess

import pytest

EVAL = "async def test_a(c):\n    assert await c.exec('true')\n"
REAL = "harness: {kind: claude-code, model: claude-sonnet-4-5}\n"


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


def test_doctor_warns_of_a_key_in_an_env_file_that_git_sees(project, ask):
    project.evals(EVAL)
    key = "AIzaSy" + "Zq81mVx04Lp" * 3
    project.write(".gitignore", ".env.ci")
    project.write(".env.ci", f"KEY={key}")
    project.write(".env.example", f"# Copy me.\nKEY={key}")
    project.write(".env.test", "MODE=test")
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)

    code, envelope = ask("doctor")

    (found,) = (check for check in envelope["data"]["checks"] if check["check"] == "ignores")
    assert (code, found["status"]) == (0, "warn")
    assert ".env.example line 2" in found["message"]
    assert key not in str(envelope)
