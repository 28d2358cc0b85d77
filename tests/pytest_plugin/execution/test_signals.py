"""Ending a run from outside, while one attempt is over and another is running."""

import json
import os
import signal
import subprocess
import sys

import pytest

from pytest_reeval.sandbox.docker.cleanup import OWNER_LABEL, owner

from ...support import wait_until

EVALS = """
import os
from pathlib import Path

async def test_quick(c):
    assert 1

async def test_endless(c):
    await c.exec("true")
    Path("running").write_text(str(os.getpid()))
    await c.exec("sleep 600")
    Path("went on").touch()
"""

ENDINGS = [
    pytest.param(number, args, id=f"{number.name}{''.join(args)}")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    for args in ([], ["-n1"])
]


def end(project, number, args):
    """Gives the exit code and the output. Ctrl-C goes to the whole group, as from a terminal."""
    project.evals(EVALS)
    command = [sys.executable, "-m", "pytest", *args]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as process:
        try:
            wait_until(lambda: any(project.root.glob(".reeval/runs/**/attempt.json")))
            wait_until((project.root / "running").exists)
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            out, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    return process.returncode, out


@pytest.mark.parametrize(("number", "args"), ENDINGS)
def test_the_record_keeps_what_had_finished(project, number, args):
    code, out = end(project, number, args)

    (path,) = project.records()
    record = json.loads(path.read_bytes())
    assert record["status"] == "interrupted"
    (quick,) = project.root.glob(".reeval/runs/*/test_quick*/*/1/attempt.json")
    assert json.loads(quick.read_bytes())["outcome"] == "pass"
    assert not (project.root / "went on").exists()
    assert "Traceback" not in out
    if number != signal.SIGKILL:
        assert code == 128 + number
        assert [each["attempts"][0]["outcome"] for each in record["evals"]] == ["pass", "skipped"]


@pytest.mark.parametrize(("number", "args"), [ENDINGS[0], ENDINGS[3], *ENDINGS[4:]])
def test_no_container_is_left(project, docker_engine, number, args):
    project.config("harness: {kind: fake}\nsandbox: {kind: docker, image: reeval-test-plain}")

    end(project, number, args)

    label = f"{OWNER_LABEL}={owner(int((project.root / 'running').read_text()))}"
    wait_until(lambda: not docker_engine.containers(all=True, filters={"label": label}))


def test_an_attempt_that_was_about_to_start_does_not(project):
    project.evals("""
        import signal
        from pathlib import Path

        @pytest.fixture
        def interrupted(c, _reeval_loop):
            _reeval_loop.call_soon(signal.raise_signal, signal.SIGINT)

        async def test_e(c, interrupted):
            Path("started").touch()
    """)

    assert project.run("--reeval-concurrency=2").code == 130
    assert not (project.root / "started").exists()
