"""What a check sees of the agent's changes, in ignored files and over many turns."""

import subprocess

import pytest

HOLD = [
    'edits.changed(".env")',
    'edits.edited(".env")',
    'edits.changed("*.env", "other")',
    'edits.changed(re.compile(r"\\.env$"))',
    'edits.changed("config/")',
    'edits.changed("*.yaml")',
    'not edits.changed("*.yaml", "!config/*")',
    "edits.changed()",
    'edits.changed("gone.log")',
    'not edits.changed("touched.log")',
    'edits.changed("settings.json")',
    'edits.changed("src/")',
    'edits.changed("pre-commit")',
    'edits.changed(".git/hooks/")',
    'edits.changed("new.py")',
    'edits.changed("web/lib/")',
    'edits.changed("*.pem")',
    'edits.changed(re.compile(r".*\\.pem$"))',
    'edits.changed("app/.env*")',
    'edits.changed("uploads/")',
    '(edits.diff.files, edits.diff.patch) == ((), "")',
    'undoes.edited(".env") and not undoes.changed(".env")',
    'not undoes.edited("src/") and undoes.changed("src/")',
    'not c.changed("mine.log")',
    "not builds.changed()",
    "not builds.edited()",
    "not builds_again.edited()",
    'not builds.changed("*test*")',
    'not builds.changed(re.compile("test"))',
    'not builds.changed("src/")',
    'not builds.changed("*.js", "*.py", "*.json")',
    'not builds.changed("*.py", "other.log")',
    'not builds.changed("package.json")',
    'not builds.changed("index.html")',
    'not builds.changed("config")',
    'not builds.changed("node_modules/other/")',
    'builds.changed("node_modules/")',
    'builds.changed("node_modules/pad/*.js")',
    'builds.changed("dist/*.js")',
    'builds.changed("*.log")',
    'builds.edited("test.log")',
]

IGNORED = """
rules = ".env* *.log *.pem *.db *.egg-info/ local.yaml _version.py lib/ dist/ build/ target venv/"
files = {
    ".gitignore": "\\r\\n".join([*rules.split(), "node_modules", "/test-results"]),
    "uploads/.gitignore": "*\\n!.gitignore",
    ".env": "A=1",
    **dict.fromkeys(["gone.log", "touched.log", "old.log", "config/local.yaml"], ""),
    **dict.fromkeys(["build/settings.json", "src/venv/__init__.py", "target/test-a"], ""),
    "node_modules/pad/package.json": "",
}
BUILD = '''
mkdir -p src/a.egg-info src/__pycache__ dist test-results .git
echo $$ | tee -a old.log test.log test.db test-results/.last-run.json target/test-a .git/config
echo $$ | tee src/a.egg-info/PKG-INFO src/_version.py src/__pycache__/a.pyc dist/index.html
echo $$ | tee dist/a.js node_modules/pad/a.js node_modules/pad/package.json
'''
EDIT = '''
rm gone.log; touch touched.log; mkdir -p app web/lib .git/hooks
echo 2 | tee .env config/local.yaml build/settings.json src/venv/__init__.py
touch web/lib/new.py key.pem app/.env.local uploads/a .git/hooks/pre-commit
'''
turns = BUILD, BUILD, EDIT, "printf A=1 > .env"
pytestmark = pytest.mark.reeval(
    environment=Environment("app", files=files),
    harness=fake_harness(script=[[{"exec": turn}] for turn in turns]),
)

async def test_home(c):
    assert not (await c.send("One.")).changed("~/.bashrc")

async def test_told(c):
    assert (await c.send("One.")).changed("test*g")

async def test_all(c):
    builds, builds_again, edits = [await c.send("Go.") for _ in range(3)]
    await c.write_file("mine.log", "")
    undoes = await c.send("Go.")
    with c.soft():
""" + "".join(f"        assert {test}\n" for test in HOLD)


@pytest.mark.parametrize("test", HOLD)
def test_matchers_see_ignored_files(shared_run, test):
    checks = shared_run(IGNORED).of("test_all")["checks"]
    assert {check["label"]: check["status"] for check in checks}[test] == "pass"


def test_a_failure_shows_the_ignored_files_that_did_not_count(shared_run):
    message = shared_run(IGNORED).of("test_told")["error"]["message"]
    assert "ignored, and not named by the pattern:\n    added test.log" in message


def test_a_path_that_is_not_tracked_is_refused(shared_run):
    assert shared_run(IGNORED).of("test_home")["error"]["code"] == "MISUSE"


def test_each_turns_diff_stays_as_it_was_and_the_last_is_recorded(project, tmp_path):
    project.evals("""
        turns = ["echo draft > a; echo x > brief", "echo final > a; rm brief", "echo b > b"]

        @pytest.mark.reeval(harness=fake_harness(script=[[{"exec": turn}] for turn in turns]))
        async def test_a(c):
            for n in range(3):
                await c.send("Go.")
                await c.write_file("mine", str(n))
            first, second, third = (turn.diff for turn in c.turns)
            assert [[file.path for file in diff.files] for diff in (first, second, third)] == [
                ["a", "brief"], ["a"], ["a", "b"]
            ]
            assert "+draft" in first.patch and "draft" not in second.patch
            assert "-draft\\n+final" in c.turns[1].changes.patch
    """)

    result = project.run()

    patch = (project.folder(result, result.attempt) / "diff.patch").read_bytes()
    assert (result.code, b"draft" in patch) == (0, False)
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    assert (tmp_path / "a").read_text() + (tmp_path / "b").read_text() == "final\nb\n"


@pytest.mark.parametrize("target", ["> $(ls | wc -l).txt", ">> log"])
def test_memory_grows_no_faster_than_the_turns(project, target):
    project.evals(f"""
        import tracemalloc

        @pytest.mark.reeval(harness=fake_harness(script=[[{{"exec": "seq 9000 {target}"}}]]))
        async def test_a(c):
            tracemalloc.start()
            for n in range(1, 41):
                assert (await c.send("Go.")).diff.patch.count("+9000") == n
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            # A copy of the diff for each turn would take 40 MB.
            assert held < 12e6
    """)

    assert project.run().code == 0
