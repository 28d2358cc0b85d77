"""What is shown while attempts run."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from pytest_reeval.testing import ScriptedModel

WAITS = """
async def test_waits(c):
    assert await c.exec("until test -e {}; do sleep 0.05; done", timeout="1m")
"""


def watch(project, reader, writer, *args):
    """Return all that a run writes. Its eval ends once it has been shown as running."""
    release = project.root / "release"
    project.evals(WAITS.format(release))
    command = [sys.executable, "-m", "pytest", *args]
    seen = b""
    with subprocess.Popen(command, stdout=writer, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(writer)
        # On Linux, a terminal that nobody holds gives an error in place of an end.
        with suppress(OSError), open(reader, "rb", buffering=0) as output:
            while chunk := output.read(4096):
                seen += chunk
                if b"test_waits[fake-run1]  $ until" in seen:
                    release.touch()
    assert process.returncode == 0
    return seen.decode()


@pytest.mark.parametrize("args", [[], ["-n1"]])
def test_a_terminal_gets_a_live_view_that_is_gone_at_the_end(project, args):
    seen = watch(project, *pty.openpty(), *args)

    after = seen.rpartition("reeval: 1 running, 0 of 1 done")[2]
    assert after.index("\x1b[J") < after.index("1 passed")


def test_a_log_gets_a_heartbeat(project):
    project.write(
        "conftest.py",
        """
        from pytest_reeval.pytest_plugin.reporting import console

        console.SILENCE_SECONDS = 0.1
        """,
    )

    seen = watch(project, *os.pipe())

    assert "\nreeval: 1 running, 0 of 1 done\n" in seen
    assert "\x1b" not in seen


def test_v_traces_the_steps_and_vv_their_payloads(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-test-Zq81mVx04LpT7hRw")
    with ScriptedModel() as model:
        project.evals(f"""
            JUDGE = {{"model": "anthropic/claude-haiku-4-5", "base_url": "{model.url}"}}

            @pytest.mark.reeval(judge=JUDGE)
            async def test_e(c):
                await c.send("go")
                assert await c.judge("Good?")
        """)
        steps, payloads = project.run("-v"), project.run("-vv")

    phases = re.findall(r"^[\d:]+ test_e\[fake-run1\] (\w+)", steps.out, re.M)
    assert set(phases) >= {"plan", "container", "harness", "judge", "check", "teardown"}
    assert '{"' not in steps.out
    assert '{"' in payloads.out
    assert (project.folder(payloads, payloads.attempt, "debug") / "trace.ndjson").exists()
