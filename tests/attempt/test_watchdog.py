"""Code that blocks pytest's loop ends at its eval's timeout, and at SIGTERM."""

import re
import signal
import subprocess
import sys

import pytest

from ..support import wait_until

AGENT = """
import os, subprocess, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TEXT, SLOW = "a" * 64 + "!", re.compile("(a+)+$")
SPIN = "while True: pass"
SWALLOW = "import time\\nwhile True:\\n try: time.sleep(60)\\n except: pass"
steps = [{"exec": f"echo '{TEXT}' | tee a '{TEXT}'"}, {"reply": TEXT}]
pytestmark = pytest.mark.reeval(harness=fake_harness(script=[steps]), timeout="1s")

async def spin():
    exec(SPIN)
"""

BLOCKERS = {
    "has_file": 'await c.has_file("a", SLOW)',
    "ran": "turn.ran(SLOW)",
    "changed": "turn.changed(SLOW)",
    "search": "SLOW.search(turn.text)",
    "search_that_rarely_heeds_a_signal": 're.search(".*!", "a" * 1_000_000)',
    "loop": "exec(SPIN)",
    "sleep": "time.sleep(600)",
    "child_process": 'subprocess.run(["sleep", "600"])',
    "bare_except": "exec(SWALLOW, {})",
    "task": "await asyncio.gather(spin(), spin())",
    "to_thread": "await asyncio.to_thread(exec, SPIN, {})",
    "pool": "with ThreadPoolExecutor() as pool: pool.submit(exec, SPIN, {}).result()",
}


def evals(*names):
    return AGENT + "".join(
        f"async def test_{name}(c):\n"
        '    turn = await c.send("Go.")\n'
        '    Path("blocking").touch(), c.observe("blocking", True)\n'
        f"    {BLOCKERS[name]}\n"
        "    assert 1\n"
        for name in names
    )


OTHERS = """
@pytest.mark.reeval(timeout="10m")
async def test_interrupts(c):
    await c.send("Go.")
    exec("raise KeyboardInterrupt")

async def test_cleans_up(c):
    try:
        await asyncio.sleep(600)
    finally:
        c.observe("sum", sum(n for n in range(1_000_000)))

def test_ordinary():
    import signal
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
"""


@pytest.fixture
def blocked(shared_run):
    # With a second to live, an attempt has no time to share the processor with eleven others.
    return shared_run(evals(*BLOCKERS) + OTHERS, "--reeval-concurrency=1")


@pytest.mark.parametrize("name", BLOCKERS)
def test_it_is_an_ordinary_timeout(blocked, name):
    attempt = blocked.of(f"test_{name}")

    assert attempt["observations"] == {"blocking": True}
    assert (attempt["outcome"], attempt["error"]["kind"]) == ("fail", "timeout")
    assert re.search(r"timed out after 1s.*\(test_e.py:\d+\)", blocked.told(f"test_{name}"))


def test_the_agents_code_cannot_end_the_run(blocked):
    assert (blocked.code, blocked.record["status"]) == (1, "complete")
    assert blocked.of("test_interrupts")["error"]["message"].startswith("the agent's code raised")


def test_what_follows_a_timeout_is_left_alone(blocked):
    assert blocked.of("test_cleans_up")["observations"] == {"sum": 499999500000}
    assert blocked.outcomes["passed"] == 1


def test_a_job_that_is_cancelled_does_not_hang_a_run_under_a_tracer(project):
    project.write("conftest.py", "import sys\nsys.settrace(lambda *_: None)")
    project.evals(f"""{evals("to_thread")}
import threading
released = threading.Lock()

async def test_waits(c):
    released.acquire()
    await asyncio.to_thread(released.acquire)

async def test_releases(c):
    await c.send("Go.")
    released.release()
    assert 1
""")

    result = project.run("--reeval-concurrency=1")

    assert result.outcomes == {"failed": 2, "passed": 1}


@pytest.mark.parametrize("name", ["search", "task"])
def test_a_neighbours_agent_goes_on_and_its_clock_stands_still(project, name):
    project.evals(f"""{AGENT}
began = asyncio.Event()

@pytest.mark.reeval(timeout="3s")
async def test_blocks(c):
    turn = await c.send("Go.")
    await began.wait()
    {BLOCKERS[name]}

@pytest.mark.reeval(timeout="2.5s", harness=fake_harness(script=[[{{"exec": "sleep 0.05"}}] * 10]))
async def test_neighbour(c):
    asyncio.get_running_loop().call_later(0.1, began.set)
    await c.send("Go.")
    assert await c.exec("true")
""")

    result = project.run()

    assert result.of("test_blocks")["error"]["kind"] == "timeout"
    assert result.of("test_neighbour")["outcome"] == "pass"


def test_under_xdist(project):
    project.evals(evals("has_file", "loop"))

    assert [each["error"]["kind"] for each in project.run("-n1").attempts] == ["timeout"] * 2


def test_a_loop_is_stopped_when_pytest_is_not_on_the_main_thread(project):
    project.evals(evals("loop"))
    script = (
        "import pytest, threading; (t := threading.Thread(target=pytest.main)).start(); t.join()"
    )

    ran = project.pytester.run(sys.executable, "-c", script, timeout=120)

    assert "the eval timed out after 1s" in ran.stdout.str()


@pytest.mark.parametrize("name", ["has_file", "loop", "bare_except", "to_thread"])
def test_sigterm_ends_the_run(project, name):
    project.evals(evals(name).replace('"1s"', '"10m"'))
    with subprocess.Popen([sys.executable, "-m", "pytest"], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until((project.root / "blocking").exists)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
