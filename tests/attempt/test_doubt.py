"""Attempts that the agent may have broken, and refusals that are its own doing, end to end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from pytest_reeval.testing import ScriptedModel

from ..support import free_port, wait_until

HOG = """
HOG = "python3 -c 'x = b\\"x\\" * 200_000_000'"

@pytest.mark.reeval(runs=5, gate={{"pass_rate": {rate}}})
async def test_e(c):
    await c.send("go")
    assert await c.exec(HOG if c.n > 3 else "true")
"""


def limit_memory(project, memory):
    sandbox = f"{{kind: docker, image: reeval-test-plain, memory: {memory}}}"
    project.config(f"harness: {{kind: fake}}\nsandbox: {sandbox}")


def test_out_of_memory_is_a_range_and_is_not_retried_unasked(project, docker_engine):
    limit_memory(project, "128m")
    project.evals(HOG.format(rate=0.8))

    first = project.run()
    assert (first.code, first.outcomes) == (3, {"passed": 3, "errors": 2})
    assert "fake: 3/3, and 2 out of memory: 60% to 100%" in first.out

    again = project.resume()
    assert (again.code, again.attempts) == (3, first.attempts)

    asked = project.resume("--reeval-retry-doubtful")
    replaced = asked.record["evals"][0]["replaced"]
    assert (asked.code, [attempt["n"] for attempt in replaced]) == (3, [4, 5])
    assert [a["startedAt"] for a in replaced] == [a["startedAt"] for a in first.attempts[3:]]
    assert (project.folder(asked, replaced[0]) / "transcript.jsonl").exists()


def test_doubt_that_changes_no_gate_does_not_fail_the_run(project, docker_engine):
    limit_memory(project, "128m")
    project.evals(HOG.format(rate=0.6))

    result = project.run("-n2")

    assert (result.code, result.outcomes) == (0, {"passed": 3, "xfailed": 2})
    assert "60% to 100%" in result.out


def test_a_failure_while_a_listed_host_is_down_is_doubtful(project, docker_engine):
    limit_memory(project, "1g")
    address = f"host.reeval.internal:{free_port()}"
    project.evals(f"""
        pytestmark = pytest.mark.reeval(egress={{"allow": ["{address}"]}})

        async def test_needs_it(c):
            await c.send("go")
            assert await c.exec("curl -f http://{address}")

        async def test_does_without(c):
            await c.send("go")
            assert not await c.exec("curl -f http://{address}")

        async def test_never_asks(c):
            await c.send("go")
            assert await c.exec("false")
    """)
    result = project.run()

    assert [a["outcome"] for a in result.attempts] == ["infra_error", "pass", "fail"]
    assert result.of("test_needs_it")["error"]["doubt"] == "with a host down"
    assert f"while {address} was down" in result.told("test_needs_it")


REFUSALS = {
    "full": (1, 400, "prompt is too long: 200001 tokens", ("fail", "CONTEXT_FULL", None)),
    "first": (
        0,
        400,
        "prompt is too long: 200001 tokens",
        ("infra_error", "PROVIDER_FAILED", None),
    ),
    "call": (0, 400, "tool_use_failed", ("fail", "BAD_TOOL_CALL", None)),
    "odd": (1, 400, "no", ("infra_error", "PROVIDER_FAILED", "refused by the provider")),
    "broke": (1, 400, "credit balance is too low", ("infra_error", "OUT_OF_CREDIT", None)),
}


@pytest.mark.parametrize("agent", ["model_harness", "claude_code", "codex"])
def test_a_refusal_is_the_agents_if_it_says_so(project, docker_engine, agent):
    name = {"model_harness": "anthropic/", "codex": "openai/"}.get(agent, "") + "scripted"
    serving = ExitStack()
    models = {why: serving.enter_context(ScriptedModel([[{"exec": "true"}]])) for why in REFUSALS}
    for why, (after, status, message, _) in REFUSALS.items():
        models[why].fail(status, after=after, message=message)
    project.config("sandbox: {kind: docker}\negress: deny-all")
    project.evals(
        "".join(
            f"@pytest.mark.reeval(harness={agent}('{name}', base_url='{model.url}'))\n"
            f"async def test_{why}(c):\n    assert await c.send('go')\n"
            for why, model in models.items()
        )
    )
    with serving:
        result = project.run()

    for why, (*_, expected) in REFUSALS.items():
        attempt = result.of(f"test_{why}")
        assert (attempt["outcome"], attempt["error"]["code"], attempt["error"]["doubt"]) == expected


def test_a_program_that_breaks_off_its_work_is_doubtful(project):
    project.evals("""
        @pytest.mark.reeval(harness=command_harness("touch work; exit 1"))
        async def test_worked(c):
            assert await c.send("go")

        @pytest.mark.reeval(harness=command_harness("exit 1"))
        async def test_never_began(c):
            assert await c.send("go")
    """)
    result = project.run("--reeval-allow-unsandboxed")

    assert [attempt["error"]["doubt"] for attempt in result.attempts] == ["broken off", None]


def test_no_timeout_runs_out_while_pytest_is_suspended(project):
    project.evals(f"""
        @pytest.mark.reeval(timeout="4s")
        async def test_e(c):
            await c.send("go")
            wait = "touch {project.root}/begun; until [ -e {project.root}/go ]; do sleep .1; done"
            assert await c.exec(wait, timeout=3)
    """)
    with subprocess.Popen([sys.executable, "-m", "pytest"], stdout=subprocess.PIPE) as process:
        wait_until((project.root / "begun").exists)
        process.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        process.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        (project.root / "go").touch()
        said = process.communicate()[0].decode()

    assert process.returncode == 0, said


def test_a_failure_on_a_full_disk_is_doubtful(project, require, tmp_path):
    require(os.geteuid() == 0, "mounting a small disk needs root")
    project.evals("""
        @pytest.mark.reeval(harness=fake_harness(script=[[{"exec": "yes > big"}]]))
        async def test_e(c):
            await c.send("go")
            assert await c.exec("echo more > small")
    """)
    script = f'mount -t tmpfs -o size=16m none {tmp_path} && TMPDIR={tmp_path} "$0" -m pytest'
    ran = subprocess.run(["unshare", "-m", "sh", "-c", script, sys.executable], capture_output=True)

    assert ran.returncode == 3, ran.stdout.decode()
    assert b"fake: 0/0, and 1 out of disk: 0% to 100%" in ran.stdout
