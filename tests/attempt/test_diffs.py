"""What a check sees of the agent's changes, in ignored files and over many turns."""

import subprocess

import pytest

HOLD = [
    'first.changed(".env")',
    'first.edited(".env")',
    'first.changed("*.env", "other")',
    'first.changed(re.compile(r"\\.env$"))',
    'first.changed("gone.log")',
    'first.changed("src/")',
    "first.changed()",
    'not first.changed("touched.log")',
    'not first.changed("*.js")',
    'not first.changed("tests/")',
    'first.changed("node_modules/")',
    'first.changed("node_modules/pad/*.js")',
    'not first.changed("node_modules/other/")',
    'first.changed("dist/*.js")',
    'first.changed(".git/hooks/")',
    '(first.diff.files, first.diff.patch) == ((), "")',
    'second.edited(".env") and not second.changed(".env")',
    'not second.edited("src/") and second.changed("src/")',
    'not c.changed("mine.log")',
    "not third.edited()",
    'third.edited("report.log")',
]

IGNORED = """
files = {".env": "A=1", "gone.log": "", "touched.log": ""}
files[".gitignore"] = ".env\\n*.log\\nlib/\\ndist/"
FIRST = '''
printf A=2 > .env; rm gone.log; touch touched.log
mkdir -p src/lib node_modules/pad dist tests/__pycache__ .git/hooks
touch src/lib/a.py node_modules/pad/a.js dist/a.js tests/__pycache__/a.pyc .git/hooks/pre-commit
'''
pytestmark = pytest.mark.reeval(
    environment=Environment("app", files=files),
    harness=fake_harness(
        script=[[{"exec": turn}] for turn in (FIRST, "printf A=1 > .env", "touch report.log")]
    ),
)

async def test_home(c):
    assert not (await c.send("One.")).changed("~/.bashrc")

async def test_all(c):
    first = await c.send("One.")
    await c.write_file("mine.log", "")
    second, third = await c.send("Two."), await c.send("Three.")
    with c.soft():
""" + "".join(f"        assert {test}\n" for test in HOLD)


@pytest.mark.parametrize("test", HOLD)
def test_matchers_see_ignored_files(shared_run, test):
    checks = shared_run(IGNORED).of("test_all")["checks"]
    assert {check["label"]: check["status"] for check in checks}[test] == "pass"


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
