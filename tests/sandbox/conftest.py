import asyncio
from contextlib import AsyncExitStack

import pytest

from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.sandbox import Sandbox


@pytest.fixture
async def start(host):
    """`await start(backend)` gives a sandbox, which is closed after the test."""
    async with AsyncExitStack() as stack:

        async def start(backend, image=None):
            image = image or await backend.prepare([], host)
            sandbox = await Sandbox.start(backend, image, trace=lambda *_, **__: None)
            stack.push_async_callback(sandbox.close)
            return sandbox

        yield start


@pytest.fixture
async def sandbox(start):
    """A folder of this machine. For anything destructive, ask for `container`."""
    return await start(FakeSandbox())


@pytest.fixture
def plain(docker_engine):
    return Docker(image="reeval-test-plain")


@pytest.fixture
async def container(start, plain):
    return await start(plain)


@pytest.fixture
def sh():
    """`await sh(sandbox, script)` gives the stdout of a script that must succeed."""

    async def sh(sandbox, script):
        who = {
            f"GIT_{role}_{key}": "t"
            for role in ("AUTHOR", "COMMITTER")
            for key in ("NAME", "EMAIL")
        }
        done = await sandbox.exec(["sh", "-ec", script], env=who, timeout=120)
        assert done.exit_code == 0, done.stderr
        return done.stdout.decode(errors="replace")

    return sh


@pytest.fixture
def eventually():
    async def eventually(condition):
        async with asyncio.timeout(90):
            while not condition():
                await asyncio.sleep(0.02)

    return eventually
