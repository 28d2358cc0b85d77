"""Workers that die or fall silent."""

import shutil
import sys
import threading
from contextlib import contextmanager

import pytest

from ...support import wait_until

EVALS = """
from pathlib import Path

@pytest.mark.reeval(runs=8)
async def test_e(c):
    if Path("doomed").exists():
        await c.exec("touch /mnt/hanging; sleep 600")
    with open("ran", "a") as log:
        print(c.n, file=log)
    assert (await c.send("Greet.")).edited()
"""

QUICK_HEARTBEAT = """
from pytest_reeval.pytest_plugin.workers import heartbeat

heartbeat.BEAT_SECONDS, heartbeat.MAX_MISSED_BEATS = 0.25, 16
"""


@contextmanager
def once_it_hangs(machine, disrupt):
    def wait_and_disrupt():
        while not (machine.disk / "hanging").exists() and not is_over.wait(0.05):
            pass
        disrupt()

    is_over, thread = threading.Event(), threading.Thread(target=wait_and_disrupt)
    (machine.disk / "doomed").touch()
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def made_on(machine):
    return sorted(map(int, (machine.disk / "ran").read_text().split()))


@pytest.mark.parametrize(
    ("how", "disruption", "other"),
    [("ssh", "switch_off", "socket"), ("ssh", "unplug", "socket"), ("socket", "unplug", "ssh")],
)
def test_the_rest_carry_on_and_a_resume_finishes(project, network, how, disruption, other):
    project.evals(EVALS)
    project.write("conftest.py", QUICK_HEARTBEAT)
    doomed, spared = network.add(how), network.add(other)

    with once_it_hangs(doomed, getattr(doomed, disruption)):
        first = project.run(*network.options)
    network.workers.remove(doomed)
    resumed = project.resume(*network.options)

    assert (first.code, first.outcomes) == (3, {"passed": 7, "errors": 1})
    (error,) = filter(None, (attempt["error"] for attempt in first.attempts))
    assert (error["code"], doomed.address in error["message"]) == ("WORKER_LOST", True)
    assert (resumed.code, resumed.outcomes) == (0, {"passed": 8})
    assert made_on(spared) == [1, 2, 3, 4, 5, 6, 7, 8]
    if disruption == "unplug":
        wait_until(lambda: not doomed.run("pgrep -fx 'sleep 600' || true"))


def test_with_no_worker_left_the_run_can_be_resumed_here(project, network):
    project.evals(EVALS)
    only = network.add("socket")

    with once_it_hangs(only, only.switch_off):
        first = project.run(*network.options)
    resumed = project.resume()

    assert (first.code, first.record["status"]) == (3, "interrupted")
    assert "no worker was left" in first.out
    assert (resumed.code, resumed.outcomes) == (0, {"passed": 8})


@pytest.mark.parametrize("ending", ["os._exit(1)", "os.kill(os.getpid(), 15)"])
def test_a_worker_that_dies_is_replaced(project, ending):
    project.evals(f"""
        import os

        async def test_dies(c):
            {ending}

        @pytest.mark.reeval(runs=3)
        async def test_passes(c):
            assert 1
    """)
    workers = "-n2" if "_exit" in ending else "--tx=popen//chdir=."

    result = project.run("-d", workers)

    assert (result.code, result.outcomes) == (3, {"passed": 3, "errors": 1})
    assert result.of("test_dies")["error"]["code"] == "WORKER_LOST"
    assert result.record["status"] == "complete"


def test_an_attempt_that_was_reported_is_not_lost_with_its_worker(project):
    project.evals("async def test_e(c):\n    assert 1")
    project.write(
        "conftest.py",
        """
        import os, pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol():
            yield
            os._exit(1)
        """,
    )

    result = project.run("-n1")

    assert (result.code, result.outcomes, result.attempt["outcome"]) == (0, {"passed": 1}, "pass")
    assert len(list(result.junit.iter("testcase"))) == 1


def test_an_attempt_from_before_a_resume_is_not_lost_with_its_worker(project):
    project.evals("""
        import os

        @pytest.mark.reeval(runs=3)
        async def test_e(c):
            if c.n == 3 and not os.path.exists("conftest.py"):
                raise KeyboardInterrupt
            assert 1
    """)
    project.run("--reeval-concurrency=1")
    project.write(
        "conftest.py",
        """
        import os, pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol():
            if os.environ["PYTEST_XDIST_WORKER"] == "gw0":
                os._exit(1)
            return (yield)
        """,
    )

    deserted = project.resume("-n1", "--max-worker-restart=0")
    result = project.resume("-n1")

    assert deserted.code == 3
    assert (result.code, result.outcomes) == (0, {"passed": 3})
    assert [attempt["outcome"] for attempt in result.attempts] == ["pass"] * 3


def test_a_worker_that_is_lost_for_good_as_it_collects_ends_the_run(project, tmp_path):
    project.evals("""
        import os, time

        if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
            while not os.path.exists("collected"):
                time.sleep(0.02)
            os.remove(os.environ["PYTHON"])
            os._exit(1)

        async def test_e(c):
            assert 1
    """)
    project.write(
        "conftest.py", "def pytest_xdist_node_collection_finished(): open('collected', 'w').close()"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    python.chmod(0o755)

    result = project.run("-d", "--tx=popen", f"--tx=popen//python={python}//env:PYTHON={python}")

    assert (result.code, result.record) == (2, None)
    assert "no worker was left" in result.out


def test_a_worker_without_its_engine_leaves_the_rest_to_the_others(
    project, unix_engine, tcp_engine
):
    project.config("sandbox: {kind: docker, image: reeval-test-plain}\nharness: {kind: fake}")
    project.write(
        "conftest.py",
        "from pytest_reeval.provision import engines\nengines.RESTART_WAIT_SECONDS = 0",
    )
    project.evals(f"""
        import os

        @pytest.mark.reeval(runs=7)
        async def test_e(c):
            if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
                os.kill(int(open("{tcp_engine.folder}/pid").read()), 9)
            assert await c.exec("true")
    """)
    sockets = (engine.socket for engine in (unix_engine, tcp_engine))

    result = project.run("-d", *(f"--tx=popen//chdir=.//env:DOCKER_HOST=unix:{s}" for s in sockets))

    assert (result.code, result.outcomes) == (3, {"passed": 5, "errors": 2})
    assert "worker gw1 has lost its engine" in result.out


@pytest.mark.parametrize("damage", [".env", "reeval.yaml"])
def test_a_replacement_that_cannot_run_leaves_the_rest_to_the_others(project, tmp_path, damage):
    project.config("sandbox: {kind: fake}\nharness: {kind: fake}\njudge: {model: anthropic/x}")
    project.write(".env", "ANTHROPIC_API_KEY=sk-ant-0123456789")
    project.evals(f"""
        import os

        @pytest.mark.reeval(runs=8)
        async def test_e(c):
            if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
                with open("{damage}", "a") as file:
                    file.write("\\nANTHROPIC_API_KEY=" if "env" in file.name else "\\n# More.")
                os._exit(1)
            while not os.path.exists("{project.root}/gw2-is-down"):
                await asyncio.sleep(0.02)
            assert c.n or await c.judge("Fine?")
    """)
    project.write(
        "conftest.py",
        "def pytest_testnodedown(node): open(f'{node.gateway.id}-is-down', 'w').close()",
    )
    copies = (shutil.copytree(project.root, tmp_path / name) for name in ("one", "two"))

    result = project.run("-d", *(f"--tx=popen//chdir={copy}" for copy in copies))

    assert (result.code, result.record["status"]) == (3, "complete")
    assert result.outcomes["passed"] >= 6
    assert "The run goes on without it." in result.out
