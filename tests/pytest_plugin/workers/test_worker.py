"""Workers on other machines, by ssh and by socket."""

import signal
import subprocess

from ...support import wait_until

KEY = "sk-ant-9f41c7d2e8b35a60"

# Each worker has a model on its own loopback, and the controller notes all that it is sent.
CONFTEST = f"""
import pytest
from pytest_reeval.testing import ScriptedModel

def pytest_reeval_config(config):
    model = ScriptedModel(key="{KEY[:9]}" + "{KEY[9:]}").__enter__()
    config.add_cleanup(lambda: model.__exit__(None, None, None))
    return {{
        "sandbox": {{"kind": "fake"}},
        "harness": {{"kind": "fake", "files": {{"greet.txt": "Hello"}}}},
        "judge": {{"model": "anthropic/house", "base_url": model.url}},
        "prices": {{"house": {{"input": 0, "output": 100}}}},
    }}

@pytest.hookimpl(optionalhook=True)
def pytest_xdist_newgateway(gateway):
    def tapped(size, read=gateway._io.read):
        with open("wire", "ab") as wire:
            wire.write(data := read(size))
        return data
    gateway._io.read = tapped
"""

EVALS = """
import os, socket

plain = Environment("plain", setup=["echo ready > ready.txt"])
house = plain.extend("house", files={"style.txt": "Ahoy"})

@pytest.mark.reeval(runs=4)
@pytest.mark.compare(baseline=plain, variants=[house])
async def test_lift(c):
    await c.send("Greet.")
    c.observe("machine", socket.gethostname())
    assert await c.has_file("ready.txt")
    assert await c.judge("Is it fine?")
    assert await c.has_file("style.txt")

@pytest.mark.reeval(harness=fake_harness(script=[[{"exec": "seq 80000 > long.txt"}]]))
@pytest.mark.parametrize("name", ["long.txt"])
async def test_large(c, name):
    assert (await c.send("Count.")).changed(name)

async def test_tells_its_key(c):
    key = os.environ["ANTHROPIC_API_KEY"]
    print(key)
    await c.send(f"Use {key}.")
    assert not await c.exec(f"echo {key}"), key

def test_ordinary(): ...
"""


def judged(project, source):
    (project.root / "reeval.yaml").unlink()
    project.write("conftest.py", CONFTEST)
    project.evals(source)


def essence(project, result):
    files = {
        (attempt["id"], str(path.relative_to(folder))): path.suffix == ".patch" and path.read_text()
        for attempt in result.attempts
        for folder in (project.folder(result, attempt), project.folder(result, attempt, "debug"))
        for path in folder.rglob("*.*")
    }
    outcomes = [(attempt["id"], attempt["outcome"]) for attempt in result.attempts]
    cells = [(cell["passRate"], cell["fingerprint"]) for cell in result.cells]
    lifts = [cell["lift"] | {"effort": None} for cell in result.cells if cell["lift"]]
    return result.code, result.outcomes, result.record["summary"], outcomes, cells, lifts, files


def test_they_give_the_record_of_one_process_and_no_key(project, network, monkeypatch):
    judged(project, EVALS)
    machines = [network.add(how, ANTHROPIC_API_KEY=KEY) for how in ("ssh", "socket")]

    spread = project.run(*network.options, "-v", "-k", "test")
    regraded = project.run(*network.options, "--reeval-regrade=latest", "-k", "lift or large")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    alone = project.run("-k", "test")

    assert spread.outcomes == {"passed": 6, "xfailed": 4, "failed": 1}
    assert essence(project, spread) == essence(project, alone)
    assert (regraded.code, regraded.outcomes) == (0, {"passed": 5, "xfailed": 4})
    where = {each["observations"].get("machine") for each in spread.attempts}
    assert where == {"machine1", "machine2", None}
    assert not any((machine.disk / ".reeval" / "runs").exists() for machine in machines)
    wire = (project.root / "wire").read_bytes()
    assert b"Use [REDACTED]" in wire
    assert KEY.encode() not in wire


def test_they_share_one_budget(project, network):
    judged(
        project,
        """
        async def test_e(c):
            await c.send("Greet.")
            assert await c.judge("Is it fine?")
        """,
    )
    for how in ("ssh", "socket"):
        network.add(how, ANTHROPIC_API_KEY=KEY)

    # A reply costs $0.002 and at the lowest limit could cost $0.0512, so there is room for five.
    result = project.run(*network.options, "--reeval-runs=12", "--reeval-budget-usd=0.06")

    summary = result.record["summary"]
    assert (result.code, result.record["status"]) == (1, "budget")
    assert (summary["pass"], summary["skipped"], round(summary["costUsd"], 6)) == (5, 7, 0.01)


def test_each_uses_its_own_engine_and_leaves_it_clean(project, network, unix_engine, tcp_engine):
    project.config("""
        sandbox: {kind: docker, image: reeval-test-plain}
        harness: {kind: fake}
        environment: {name: built, setup: ["echo ready > ready.txt"]}
        runs: 6
    """)
    project.evals("async def test_e(c):\n    assert await c.has_file('ready.txt')")
    for how, engine in (("ssh", unix_engine), ("socket", tcp_engine)):
        network.add(how, DOCKER_HOST=f"unix://{engine.socket}")

    result = project.run(*network.options)

    assert (result.code, result.outcomes) == (0, {"passed": 6})
    assert unix_engine.leftovers() == tcp_engine.leftovers() == []


def test_ctrl_c_ends_their_attempts(project, network):
    project.evals("""
        @pytest.mark.reeval(runs=2)
        async def test_e(c):
            await c.exec("touch /run/started; sleep 600")
    """)
    machines = [network.add(how) for how in ("ssh", "socket")]

    def wait_for(script):
        wait_until(lambda: all(each.run(f"if {script}; then echo; fi") for each in machines))

    with subprocess.Popen([*network.command, *network.options], stdout=subprocess.PIPE) as run:
        wait_for("test -e /run/started")
        run.send_signal(signal.SIGINT)
        out, _ = run.communicate(timeout=120)

    assert run.returncode == 130
    assert b"--resume" in out
    wait_for("! pgrep -fx 'sleep 600' >/dev/null")


def test_they_grade_the_stored_work_of_a_run_that_is_resumed(project, network):
    source = """
        @pytest.mark.reeval(runs=2)
        async def test_e(c):
            await c.send("Greet.")
            assert await c.exec("cat greet.txt")
            assert await c.judge("Is it fine?")
    """
    judged(project, source)
    assert project.run().code == 3  # The judge rejects a request with no key.
    network.add("socket", ANTHROPIC_API_KEY=KEY)

    result = project.resume(*network.options)

    assert (result.code, [bool(each["workOf"]) for each in result.attempts]) == (0, [True, True])
