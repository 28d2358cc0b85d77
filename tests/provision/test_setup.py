import asyncio
import re
import sys

import pytest

from pytest_reeval import Environment, ReevalError, Setup, secret
from pytest_reeval.common.errors import Code


def stamp(name):
    """A step that writes something new each time it runs."""
    return f"od -An -N8 -tx1 /dev/urandom >> {name}; echo {name} >> order"


async def distinct(sandboxes, name):
    return len({await ready.sandbox.read(name) for ready in sandboxes})


async def test_steps_run_once_for_all_attempts_and_each_gets_the_log(open_sandbox, backend, sh):
    steps = [stamp("a"), "echo out; echo err >&2; echo out"]
    environment = Environment("e", sandbox=backend, setup=steps)
    logs = [[], [], []]
    sandboxes = await asyncio.gather(*(open_sandbox(environment, log=log) for log in logs))
    assert await distinct(sandboxes, "a") == 1
    assert len({"".join(log) for log in logs}) == 1
    assert "\nout\nerr\nout\n(exited 0 after" in "".join(logs[0])

    await sh(sandboxes[0], "touch only-here")
    later = await open_sandbox(environment)
    assert await later.sandbox.read("only-here") is None


@pytest.mark.parametrize(
    "step",
    [Setup(stamp("b"), every_attempt=True), Setup(f"{stamp('b')}; sleep 600 & echo $! > pid")],
    ids=["asked", "leaves a process"],
)
async def test_a_step_and_those_after_it_run_in_each_attempt(open_sandbox, backend, sh, step):
    environment = Environment("e", sandbox=backend, setup=[stamp("a"), step, stamp("c")])
    logs = [[], []]
    sandboxes = await asyncio.gather(*(open_sandbox(environment, log=log) for log in logs))
    assert [await distinct(sandboxes, name) for name in "abc"] == [1, 2, 2]
    for ready, log in zip(sandboxes, logs, strict=True):
        assert await sh(ready, "cat order") == "a\nb\nc"
        assert "".join(log).count("(exited 0") == 3
        await sh(ready, "test ! -e pid || kill -0 $(cat pid)")


async def test_a_failed_step_fails_every_attempt_alike(open_sandbox, backend):
    base = Environment("base", sandbox=backend, setup=["true", "seq 1000; date +%N; exit 7"])
    environment = base.extend("child", setup="echo unreached")
    logs = [[], []]
    errors = await asyncio.gather(
        *(open_sandbox(environment, log=log) for log in logs), return_exceptions=True
    )
    assert [error.code for error in errors] == [Code.SETUP_FAILED] * 2
    assert errors[0].message == errors[1].message
    heading, *tail = errors[0].message.splitlines()
    step = 'setup step 2/3 "seq 1000; date +%N; exit 7" in environment base'
    assert re.fullmatch(rf"{re.escape(step)} exited 7 after \S+:", heading)
    assert (len(tail), tail[-2]) == (20, "  1000")
    assert all("\n1\n2\n" in "".join(log) and "unreached" not in "".join(log) for log in logs)


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (Setup("sleep 600", timeout="100ms"), "timed out after 100ms. Raise Setup"),
        (Setup("true", cwd="nowhere"), "nowhere"),
    ],
)
async def test_a_step_that_cannot_finish(open_sandbox, step, told):
    with pytest.raises(ReevalError, match=told) as caught:
        await open_sandbox(setup=step)
    assert caught.value.code is Code.SETUP_FAILED


async def test_a_failure_names_the_hosts_that_egress_blocked(open_sandbox, in_docker):
    with pytest.raises(ReevalError, match=r"\(egress blocked packages.invalid\)"):
        await open_sandbox(
            sandbox=in_docker, egress="deny-all", setup="curl https://packages.invalid"
        )


@pytest.mark.parametrize(
    "change",
    [{"files": {"x": "x"}}, {"env": {"X": "x"}}, {"egress": "allow-all"}, {"rules": "r"}],
    ids=lambda change: next(iter(change)),
)
async def test_a_snapshot_is_not_shared_with_a_different_environment(open_sandbox, change):
    base = Environment("base", setup=stamp("a"))
    sandboxes = [
        await open_sandbox(e) for e in (base, base.extend("same"), base.extend("other", **change))
    ]
    assert await distinct(sandboxes[:2], "a") == 1
    assert await distinct(sandboxes, "a") == 2


@pytest.mark.parametrize("to", ["agent", "checks"])
async def test_an_exposed_secret_is_never_in_a_snapshot(open_sandbox, host, snapshots, to):
    host.variables["DB_PASSWORD"] = "real-value"
    env = {"DB_PASSWORD": secret(expose=True, to=to)}
    for _ in range(2):
        ready = await open_sandbox(env=env, setup='echo "$DB_PASSWORD" > saved')
        assert await ready.sandbox.read("saved") == b"real-value\n"
    assert snapshots == []


async def test_what_a_step_saves_of_the_proxy_holds_in_every_attempt(
    open_sandbox, in_docker, host, sh
):
    host.variables["API_TOKEN"] = "real-value"
    variables = 'echo "$API_TOKEN $HTTPS_PROXY $SSL_CERT_FILE"'
    environment = Environment(
        "e",
        sandbox=in_docker,
        env={"API_TOKEN": secret(hosts=["api.invalid"])},
        setup=f"{variables} > saved; {stamp('a')}",
    )
    sandboxes = [await open_sandbox(environment), await open_sandbox(environment)]
    assert await distinct(sandboxes, "a") == 1
    assert await sh(sandboxes[1], "cat saved") == await sh(sandboxes[1], variables)
    assert "real-value" not in await sh(sandboxes[1], "cat saved")


@pytest.mark.parametrize(
    ("step", "check"),
    [
        (
            f"'{sys.executable}' -m venv --without-pip v",
            '. v/bin/activate; echo "${VIRTUAL_ENV%/v}"',
        ),
        ('ln -s "$PWD" here', "readlink here"),
        ('echo "$HTTP_PROXY" > proxy', 'test "$(cat proxy)" = "$HTTP_PROXY" && pwd'),
    ],
    ids=["venv", "symlink", "proxy"],
)
async def test_the_fake_sandbox_reruns_a_step_that_saves_its_own_paths(
    open_sandbox, sh, step, check
):
    sandboxes = [await open_sandbox(setup=[stamp("a"), step]) for _ in range(2)]
    assert await distinct(sandboxes, "a") == 1
    assert [await sh(ready, check) for ready in sandboxes] == [
        ready.sandbox.workspace for ready in sandboxes
    ]


async def test_a_sandbox_that_dies_in_setup_takes_no_other_attempt_with_it(
    open_sandbox, tmp_path, eventually
):
    first = tmp_path / "first"
    environment = Environment("e", setup=f"if mkdir '{first}'; then sleep 600; fi; touch ready")
    cancelled = asyncio.create_task(open_sandbox(environment))
    await eventually(first.exists)
    other = asyncio.create_task(open_sandbox(environment))
    cancelled.cancel()
    assert await (await other).sandbox.read("ready") == b""
