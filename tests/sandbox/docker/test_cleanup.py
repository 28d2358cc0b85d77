"""Whenever and however the host ends, the engine is left as it was."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from pytest_reeval.sandbox.docker import cleanup
from pytest_reeval.sandbox.docker.cleanup import OWNER_LABEL

HOST = """
import asyncio, os, sys
from pytest_reeval.sandbox.docker import Docker, cleanup, container
from pytest_reeval.sandbox.sandbox import Sandbox

async def pause(*args):
    print(flush=True)
    await asyncio.sleep(600)

async def main(moment):
    if moment == "outliving":
        cleanup.set_image_owner(os.getppid())
    if moment == "created":
        container.attach = pause
    sandbox = await Sandbox.start(Docker(), "reeval-test-plain")
    await sandbox.spawn("sleep 600")
    if moment == "frozen":
        await sandbox.freeze()
    if moment == "outliving":
        await sandbox.freeze()
        print(flush=True)
        await asyncio.to_thread(sys.stdin.read)
        return await sandbox.close()
    await pause()

asyncio.run(main(sys.argv[1]))
"""


@pytest.fixture
def owned_by(docker_engine):
    def owned_by(pid):
        label = {"label": f"{OWNER_LABEL}={cleanup.owner(pid)}"}
        return docker_engine.containers(all=True, filters=label) + docker_engine.images(
            filters=label
        )

    return owned_by


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("running", signal.SIGINT),
        ("running", signal.SIGKILL),
        ("created", signal.SIGINT),
        ("created", signal.SIGTERM),
        ("created", signal.SIGKILL),
        ("frozen", signal.SIGKILL),
    ],
)
async def test_a_signal_leaves_nothing(owned_by, eventually, moment, number):
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, moment, stdout=subprocess.PIPE
    )
    await host.stdout.readline()
    assert len(owned_by(host.pid)) == (2 if moment == "frozen" else 1)
    host.send_signal(number)
    await host.communicate()
    await eventually(lambda: not owned_by(host.pid))


async def test_a_worker_sweeps_after_a_killed_controller(owned_by, eventually):
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", HOST, "outliving"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as controller:
        controller.stdout.readline()
        assert len(owned_by(controller.pid)) == 1
        controller.kill()
        controller.wait()
    await eventually(lambda: not owned_by(controller.pid))


async def test_a_start_that_is_cancelled_at_any_point_leaves_nothing(start, plain, owned_by):
    for delay in (0, 0.005, 0.02, 0.05, 0.1, 0.15):
        starting = asyncio.create_task(start(plain, plain.image))
        await asyncio.sleep(delay)
        if starting.cancel():
            await asyncio.wait([starting])
        else:
            await starting.result().close()
        assert not owned_by(os.getpid())


def test_a_sweep_spares_the_living_and_other_machines(docker_engine, plain):
    with subprocess.Popen(["true"]) as gone:
        pass
    owners = [cleanup.owner(gone.pid), cleanup.owner(os.getpid()), f"elsewhere/0/{gone.pid}"]
    ids = [
        docker_engine.create_container(plain.image, "true", labels={OWNER_LABEL: owner})["Id"]
        for owner in owners
    ]
    cleanup.remove_orphans(docker_engine)
    left = {found["Id"] for found in docker_engine.containers(all=True, filters={"id": ids})}
    for id in left:
        docker_engine.remove_container(id)
    assert left == set(ids[1:])
