import asyncio
import subprocess
import sys
import uuid

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker.images import job
from pytest_reeval.sandbox.docker.images.dockerfile import BuildOptions

PREPARE = """
import asyncio, os, pathlib, sys
from pytest_reeval.sandbox.docker.engine import connect
from pytest_reeval.sandbox.docker.images.stack import ImageStack
from pytest_reeval.common.host import Host

host = Host(root=pathlib.Path(sys.argv[1]), variables=os.environ, say=print, once=None)
stack = ImageStack(connect(None), "", host)
options = dict(image=None, from_=None, dockerfile=None, layers=())
print(asyncio.run(stack.prepare(install=sys.argv[2:], **options)))
"""


def prepare_elsewhere(root, *install):
    command = [sys.executable, "-c", PREPARE, root, *install]
    return asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)


@pytest.fixture
def stuck(docker_engine, serve, eventually):
    """A command that never ends, a wait for it to start, and whether its container is left."""
    names = []
    server = serve(lambda request: (names.append(request.path[1:]), (200, b""))[1])
    container_id = "$(grep -oE '[0-9a-f]{64}/hostname' /proc/self/mountinfo | cut -c-64)"

    class Stuck:
        command = f"curl -s --noproxy '*' http://{server}/{container_id}; sleep 600"

        async def started(self):
            await eventually(lambda: names)
            assert self.is_left()

        def is_left(self):
            return bool(docker_engine.containers(all=True, filters={"id": names[0]}))

    return Stuck()


async def test_a_failure_has_its_command_last_lines_fix_and_log(prepare, host, said):
    command = r"seq 100; printf '\033[31mbad \377 thing'; exit 7"
    with pytest.raises(ReevalError) as raised:
        await prepare(install=["echo Connection refused, but fine", command])

    (log,) = host.cache.glob("images/*.log")
    headline, *rest = raised.value.message.splitlines()
    assert raised.value.code is Code.IMAGE_CONFIG
    assert headline == (
        f"building the install layer failed: `{command}` exited with 7. Fix that `install` command."
    )
    assert rest[-3:] == ["  100", "  bad \ufffd thing", f"  log: {log}"]
    assert len(rest) < 20
    assert "but fine\n$ seq 100" in log.read_text()
    assert "\n1\n2\n3\n" in log.read_text()
    assert not any("trying again" in line for line in said)


async def test_a_step_that_is_killed_is_a_resource_failure(prepare):
    with pytest.raises(ReevalError, match="lack of memory") as raised:
        await prepare(install=["kill -9 $$"])
    assert raised.value.code is Code.IMAGE_RESOURCE


@pytest.mark.parametrize("failures", [2, 3])
async def test_a_network_failure_is_retried_twice(prepare, serve, unique, failures):
    statuses = [503] * failures + [200]
    server = serve(lambda request: (statuses.pop(0), b""))
    fetch = f"import urllib.request as r; r.urlopen('http://{server}/{unique}')"
    building = prepare(install=[f'no_proxy=* python3 -c "{fetch}"'])
    if failures == 2:
        await building
        assert statuses == []
    else:
        with pytest.raises(ReevalError, match="on the network three times") as raised:
            await building
        assert raised.value.code is Code.IMAGE_TRANSIENT
        assert statuses == [200]


async def test_much_output_is_not_passed_on(prepare, said, unique):
    await prepare(install=[f"seq 50000; head -c 20000000 /dev/zero | tr '\\0' x # {unique}"])
    assert len(said) < 10
    assert max(map(len, said)) < 120


async def test_a_step_that_never_ends_is_stopped(prepare, said, monkeypatch):
    monkeypatch.setattr(job, "MAX_JOB_SECONDS", 1.0)
    monkeypatch.setattr(job, "PROGRESS_SECONDS", 0.0)
    with pytest.raises(ReevalError, match="still running after 1s"):
        await prepare(install=["sleep 600"])
    assert any(line.startswith("building the install layer (") for line in said)


async def test_a_layer_is_built_once_across_processes(prepare, host, serve, tmp_path):
    builds = []
    server = serve(lambda request: (builds.append(request.path), (200, b""))[1])
    command = f"curl -s --noproxy '*' http://{server}/{uuid.uuid4()}; sleep 2"
    others = [await prepare_elsewhere(host.root, command) for _ in range(2)]
    ours = await asyncio.gather(prepare(install=[command]), prepare(install=[command]))
    theirs = [(await other.communicate())[0].decode().split()[-1] for other in others]
    assert len({*ours, *theirs}) == 1
    assert len(builds) == 1


async def test_cancelling_removes_the_container(prepare, stuck, eventually):
    building = asyncio.ensure_future(prepare(install=[stuck.command]))
    await stuck.started()
    building.cancel()
    with pytest.raises(asyncio.CancelledError):
        await building
    await eventually(lambda: not stuck.is_left())


async def test_cancelling_stops_a_dockerfile(prepare, plain_host, tmp_path, eventually, unique):
    def is_running():
        search = ["pgrep", "--full", f"^/bin/sh -c sleep 600; : {unique}"]
        return subprocess.run(search, capture_output=True).returncode == 0

    (tmp_path / "Dockerfile").write_text(f"FROM reeval-test-plain\nRUN sleep 600; : {unique}")
    building = asyncio.ensure_future(prepare(dockerfile=BuildOptions(tmp_path / "Dockerfile")))
    await eventually(is_running)
    building.cancel()
    with pytest.raises(asyncio.CancelledError):
        await building
    await eventually(lambda: not is_running())


@pytest.mark.parametrize("signal", [2, 9], ids=["SIGINT", "SIGKILL"])
async def test_a_signal_leaves_no_container(default_image, stuck, tmp_path, signal, eventually):
    process = await prepare_elsewhere(tmp_path, stuck.command)
    await stuck.started()
    process.send_signal(signal)
    await eventually(lambda: process.returncode is not None and not stuck.is_left())
