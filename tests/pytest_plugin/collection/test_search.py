import pytest

EVAL = "async def test_e(c):\n    await c.send('Go.')\n    assert await c.has_file('greet.txt')"
CASES = "cases: [{name: a, task: Go., assertions: [{kind: not_contains, value: Ahoy}]}]"
MANIFEST = "---\nname: house\ndescription: Greets.\n---\nSay Ahoy.\n"


def add_skill(project, folder):
    project.write(f"{folder}/SKILL.md", MANIFEST)
    project.write(f"{folder}/evals/a.yaml", CASES)


def files_run(project, *args):
    result = project.run("--reeval-evals-only", *args)
    assert result.code == 0
    return sorted(each["id"].partition("::")[0] for each in result.record["evals"])


@pytest.mark.parametrize(
    ("settings", "args"),
    [
        ("", []),
        ("testpaths = tests", ["-n2"]),
        ("addopts = tests\npython_files = check_*.py", []),
    ],
)
def test_evals_are_found_wherever_the_ordinary_tests_are(project, settings, args):
    project.write("pytest.ini", f"[pytest]\n{settings}")
    project.write("tests/test_plain.py", "def test_plain(): pass")
    project.evals(EVAL, "evals/test_e.py")
    found = [".agents/skills/a", ".claude/skills/z", "app/.claude/skills/c", "skills/.curated/d"]
    for folder in [*found, ".claude/worktrees/w/skills/e", "node_modules/p/skills/f"]:
        add_skill(project, folder)
    (project.root / ".claude/skills/link").symlink_to("../../.agents/skills/a")
    (project.root / ".agents/skills/link").symlink_to("../../.claude/skills/z")
    (project.root / ".claude/skills/loop").symlink_to(".")
    project.write(".claude/skills/z/scripts/test_script.py", "raise SystemExit(1)")

    wanted = ["evals/test_e.py", *(f"{folder}/evals/a.yaml" for folder in found)]
    assert files_run(project, *args) == sorted(wanted)
    assert project.run().record is None or not settings, "plain pytest keeps to its settings"


def test_what_the_user_leaves_out_stays_out(project):
    project.write("pytest.ini", "[pytest]\ntestpaths = tests\nnorecursedirs = .* drafts")
    project.evals(EVAL, "tests/test_e.py")
    for folder in (".claude/skills/a", "skills/b", "drafts/c", "other/skills/d", "env/skills/e"):
        add_skill(project, folder)
    project.write("other/reeval.yaml", "harness: {kind: fake}")
    project.write("env/pyvenv.cfg", "")

    assert files_run(project, "--ignore=.claude") == ["skills/b/evals/a.yaml", "tests/test_e.py"]
    assert files_run(project, "tests") == ["tests/test_e.py"]


def test_a_folder_of_skills_that_is_a_link_is_run_once(project):
    add_skill(project, ".claude/skills/a")
    (project.root / "skills").symlink_to(".claude/skills")

    assert len(files_run(project)) == 1
