"""Workers with a copy of the project of their own, which must run what the user has."""

import shutil

import pytest

EVALS = """
import os
from helper import GREETING

@pytest.mark.reeval(environment=Environment("house", skills=[skill.local("house")]))
async def test_e(c):
    open("ran", "w").close()
    assert GREETING
"""
# The first worker has passed its preflight before the second is heard of.
LATECOMER = """
import os, time, pytest

@pytest.hookimpl(wrapper=True)
def pytest_collection_finish():
    is_late = os.environ["PYTEST_XDIST_WORKER"] == "gw1"
    time.sleep(is_late * 1.5)
    yield
    time.sleep(is_late * 1.5)
"""
SKILL = "---\nname: house\ndescription: Greets.\n---\nSay Ahoy.\n"


@pytest.fixture
def copies(project, tmp_path):
    """Makes two copies of the project as it is then, and gives them with the options."""
    project.evals(EVALS)
    project.write("helper.py", "GREETING = 'Ahoy'")
    project.write("house/SKILL.md", SKILL)
    project.write("pytest.ini", "")

    def make():
        made = [shutil.copytree(project.root, tmp_path / name) for name in ("one", "two")]
        return made, ["-d", *(f"--tx=popen//chdir={folder}" for folder in made)]

    return make


def refusal(result, folders):
    assert (result.code, result.record) == (2, None)
    assert not any((folder / "ran").exists() for folder in folders)
    return result.out


@pytest.mark.parametrize(
    ("edited", "named"), [("helper.py", "helper.py"), ("house/notes.md", "house")]
)
def test_a_stale_copy_runs_nothing(project, copies, edited, named):
    folders, options = copies()
    project.write(edited, "GREETING = 'Hello'")

    out = refusal(project.run(*options), folders)

    assert out.count(f"has another {named} than this machine") == 1


def test_a_key_that_one_worker_lacks_stops_them_all(project, copies):
    project.config("sandbox: {kind: fake}\nharness: {kind: fake}\njudge: {model: anthropic/x}")
    project.evals(f"{EVALS}    assert await c.judge('Fine?')")
    project.write("conftest.py", LATECOMER)
    folders, options = copies()
    (folders[0] / ".env").write_text("ANTHROPIC_API_KEY=sk-ant-0123456789")

    out = refusal(project.run(*options, "--reeval-runs=4"), folders)

    assert "reeval: on worker gw1: missing credentials: ANTHROPIC_API_KEY" in out


def test_a_budget_that_does_not_reach_them_runs_nothing(project, copies, monkeypatch):
    folders, options = copies()
    monkeypatch.setenv("PYTEST_ADDOPTS", "--reeval-budget-usd=1")

    out = refusal(project.run(options[0], f"{options[1]}//env:PYTEST_ADDOPTS="), folders)

    assert "worker gw0 was not given the same --reeval-budget-usd" in out


def test_workers_that_plan_differently_run_nothing(project, copies):
    project.evals(f"{EVALS}\npytestmark = pytest.mark.reeval(timeout=os.environ['LIMIT'])")
    folders, (dist, one, two) = copies()

    out = refusal(project.run(dist, f"{one}//env:LIMIT=1m", f"{two}//env:LIMIT=2m"), folders)

    assert "plans other evals than the first worker" in out


@pytest.mark.parametrize(
    ("beside", "told"), [("", "plans other skips"), ("def test_o(): ...", "would skip every eval")]
)
def test_a_worker_that_would_skip_its_share_runs_nothing(project, copies, beside, told):
    project.evals(f"{EVALS}\npytestmark = pytest.mark.skipif('NO' in os.environ, reason='No.')")
    project.write("test_o.py", beside)
    folders, (dist, one, two) = copies()

    assert told in refusal(project.run(dist, one, f"{two}//env:NO=1"), folders)


def test_the_controller_chooses_the_profile(project, copies):
    project.config("""
        sandbox: {kind: fake}
        harness: {kind: fake}
        profiles: {big: {defaults: {runs: 3}}}
    """)
    _, options = copies()
    project.write(".env.local", "REEVAL_PROFILE=big")

    result = project.run(*options, "test_e.py::test_e")

    assert (result.code, result.record["profile"], len(result.attempts)) == (0, "big", 3)


@pytest.mark.parametrize("paths", [(), ("test_e.py",)])
def test_a_project_that_xdist_copies_has_its_record_here(project, copies, tmp_path, paths):
    result = project.run("-d", f"--tx=popen//chdir={tmp_path}", "--rsyncdir=.", *paths)

    assert (result.code, result.attempt["outcome"]) == (0, "pass")
    assert (tmp_path / "ran").exists()
