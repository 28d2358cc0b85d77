"""VS Code's command lines, with a stand-in that listens to the hooks that its adapter reads."""

import json
import sys

import pytest

ADAPTER = """
import json, pytest

map_id_to_path = {}

def send(*message):
    with open("messages", "a") as messages:
        print(json.dumps(message), file=messages)

def absolute(path, nodeid):
    return f"{path}::{nodeid.partition('::')[2]}"

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item):
    map_id_to_path[item.nodeid] = item.path
    yield

def pytest_exception_interact(node, call, report):
    outcome = "failed" if call.excinfo.typename == "AssertionError" else "error"
    send("result", absolute(node.path, node.nodeid), outcome, report.longreprtext)

@pytest.hookimpl(hookwrapper=True)
def pytest_report_teststatus(report):
    if report.when == "call" or (report.when == "setup" and report.skipped):
        id = absolute(map_id_to_path.get(report.nodeid), report.nodeid)
        send("result", id, report.outcome, report.longreprtext)
    yield

def pytest_sessionfinish(session, exitstatus):
    send("status", int(exitstatus))
    for item in session.items if session.config.option.collectonly else ():
        # It takes the id of a parametrized item apart at these.
        assert not hasattr(item, "callspec") or ("[" in item.name and ".py" in item.nodeid)
        send("item", absolute(item.path, item.nodeid))
"""

EVALS = """
import os

@pytest.mark.reeval(runs=2, gate={"pass_rate": 0.5})
async def test_tolerated(c):
    assert c.n == 1

@pytest.mark.reeval(runs=2, gate={"pass_rate": 1})
async def test_gated(c):
    assert c.n == 1, os.environ["SOME_TOKEN"]

@pytest.mark.reeval(environment=Environment("e", setup=["false"]))
async def test_infra(c): ...

@pytest.mark.reeval(todo=True)
async def test_later(c): ...

def test_ordinary(): ...
"""

CASES = """
cases:
  - {name: "says: hello", task: Greet., assertions: [{kind: not_contains, value: Ahoy}]}
"""

SECRET = "plum-7Hq2Zx91LpT4vKw8"


@pytest.fixture
def vscode(project, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    project.write("vscode_pytest.py", ADAPTER)
    project.write("a.eval.yaml", CASES)
    project.evals(EVALS)

    def run(*args):
        """Gives what the adapter heard, once it is known to accept the exit status."""
        command = ["-m", "pytest", "-p", "vscode_pytest", f"--rootdir={project.root}", *args]
        ran = project.pytester.run(sys.executable, *command, timeout=300)
        text = (messages := project.root / "messages").read_text()
        messages.unlink()
        heard = [json.loads(line) for line in text.splitlines()]
        assert {rest[0] for kind, *rest in heard if kind == "status"} in ({0}, {1}, {0, 1})
        assert not ran.errlines
        assert SECRET not in text
        return [tuple(rest) for kind, *rest in heard if kind != "status"]

    return run


@pytest.mark.parametrize("args", [[], ["-n1"]])
def test_each_id_that_is_discovered_gets_one_result(vscode, args):
    ids = [id for (id,) in vscode("--collect-only")]

    heard = vscode(*args, *ids)

    # Its terminal summary asks again. Under xdist an ordinary test also comes without its path.
    results = {(id, outcome) for id, outcome, _ in heard if not id.startswith("None")}
    assert sorted(id for id, _ in results) == sorted(ids)
    assert {id.partition("::")[2]: outcome for id, outcome in results} == {
        "cases[says: hello-fake-run1]": "passed",
        "test_tolerated[fake-run1]": "passed",
        "test_tolerated[fake-run2]": "skipped",
        "test_gated[fake-run1]": "passed",
        "test_gated[fake-run2]": "failed",
        "test_infra[fake-run1]": "error",
        "test_later": "skipped",
        "test_ordinary": "passed",
    }


def test_one_id_is_judged_on_its_own(project, vscode):
    id = f"{project.root}/test_e.py::test_tolerated[fake-run2]"

    ((heard, outcome, message),) = set(vscode(id))

    assert (heard, outcome) == (id, "failed")
    assert "assert 2 == 1" in message
