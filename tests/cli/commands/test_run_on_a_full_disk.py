import json

import pytest

# With no room to grow a file, writes fail as on a full disk, and that needs no mount.
FILL = """
import atexit, resource

def {hook}():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))

# Coverage saves its data at exit.
atexit.register(resource.setrlimit, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""
EVAL = """
@pytest.mark.reeval(runs=12)
async def test_a(c):
    assert await c.exec("true")
"""


@pytest.fixture
def earlier(project):
    project.evals(EVAL)
    project.run("--reeval-runs=1")
    (path,) = project.records()
    content = path.read_bytes()
    yield
    assert path.read_bytes() == content


def test_a_run_that_cannot_be_saved_does_not_start(project, earlier, ask):
    project.write("conftest.py", FILL.format(hook="pytest_runtestloop"))

    code, envelope = ask("run")

    assert (code, envelope["errors"][0]["code"]) == (2, "CANNOT_WRITE")
    assert len(project.records()) == 1
    assert not list(project.root.glob(".reeval/live/*"))


@pytest.mark.parametrize("how", ["--concurrency=1", "-n2"])
def test_a_run_stops_when_the_disk_fills_and_can_be_resumed(project, earlier, reeval, ask, how):
    project.write("conftest.py", FILL.format(hook="pytest_runtest_logfinish"))

    ran = reeval("run", how, "--json")

    envelope = json.loads(ran.stdout)
    assert (ran.returncode, envelope["errors"][0]["code"]) == (2, "CANNOT_WRITE")
    assert envelope["data"]["summary"]["skipped"]
    assert f"reeval run --resume {envelope['data']['runId']}" in ran.stderr
    (project.root / "conftest.py").unlink()
    code, resumed = ask("run", "--resume")
    assert (code, resumed["data"]["runId"]) == (0, envelope["data"]["runId"])
    assert resumed["data"]["summary"]["pass"] == 12
