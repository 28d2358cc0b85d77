import shlex

import pytest

KEY = "sk-test-Zq81mVx04LpT7hRw"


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


MANIFEST = "---\nname: house\ndescription: Greets.\n---\nSay Ahoy.\n"


def test_a_scaffold_is_refused_until_it_is_filled_in(project, reeval):
    (project.root / "reeval.yaml").unlink()
    project.write("skills/house/SKILL.md", MANIFEST)
    project.write("skills/bare/SKILL.md", MANIFEST)
    cases = project.root / "skills/house/evals/house.eval.yaml"

    assert reeval("init", "skills/house").returncode == 0
    unfilled = reeval("list")
    assert unfilled.returncode == 2
    assert 'task in case "does its job" at skills/house/evals/house.eval.yaml:4' in unfilled.stderr

    cases.write_text(filled := cases.read_text().replace("TODO(reeval) ", ""))
    assert reeval("init", "skills/house/SKILL.md").returncode == 0
    assert cases.read_text() == filled
    assert project.run().outcomes == {"passed": 1, "failed": 2}

    (project.root / "reeval.yaml").unlink()
    listed = reeval("list")
    assert (listed.returncode, listed.stderr) == (0, "")
    assert listed.stdout.splitlines()[:2] == [
        "skills/house/evals/house.eval.yaml (skill house)",
        "     3  does its job  (loaded, smoke)",
    ]
    assert "skills/bare is a skill with no cases" in listed.stdout


@pytest.mark.parametrize("folder", [".", ".claude/skills/my house"])
def test_the_printed_commands_work_beside_a_projects_own_tests(project, reeval, folder):
    (project.root / "reeval.yaml").unlink()
    settings = '[tool.pytest.ini_options]\ntestpaths = ["tests"]\naddopts = "--strict-markers"\n'
    project.write("pyproject.toml", settings)
    project.write("tests/test_app.py", "import not_installed")
    project.write(".claude/skills/my house/SKILL.md", MANIFEST)
    project.write(".claude/skills/bare/SKILL.md", MANIFEST)

    printed = reeval("init", folder).stdout.splitlines()

    for cases in project.root.glob(".claude/skills/*/evals/*"):
        cases.write_text(
            "cases: [{name: a, task: Go, assertions: [{kind: not_contains, value: zz}]}]"
        )
    commands = [shlex.split(line, comments=True) for line in printed if "  reeval " in line]
    assert [(words[1], reeval(*words[1:]).returncode) for words in commands] == [
        ("doctor", 0),
        ("run", 0),
    ]
    assert "name the evals' folder" in reeval("doctor").stdout
    project.write("tests/test_app.py", "def test_app(): pass")
    assert "1 eval, 1 attempt" in reeval("doctor").stdout
    assert ".claude/skills/bare is a skill with no cases" in reeval("list").stdout
    assert (project.root / "pyproject.toml").read_text() == settings
