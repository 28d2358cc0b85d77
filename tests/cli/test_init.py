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
