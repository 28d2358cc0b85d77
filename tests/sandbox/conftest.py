import asyncio
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack
from itertools import product

import pytest

from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.sandbox import Sandbox

HOST = """
import asyncio, pathlib, sys, types
import pytest_reeval
from pytest_reeval.sandbox.sandbox import Sandbox

async def main():
    backend = getattr(pytest_reeval, sys.argv[1])()
    image = await backend.prepare([], types.SimpleNamespace(root=pathlib.Path.cwd()))
    sandbox = await Sandbox.start(backend, image)
    await sandbox.freeze()
    await sandbox.exec(f"sh -c 'sleep 600; true' {input()} &")
    print("ready", flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


@pytest.fixture
async def start(host):
    """`await start(backend)` gives a sandbox, which is closed after the test."""
    async with AsyncExitStack() as stack:

        async def start(backend, image=None):
            image = image or await backend.prepare([], host)
            sandbox = await Sandbox.start(backend, image)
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


@pytest.fixture(
    params=product(["plain", "musl", "busybox"], [None, "root"]), ids="{0[0]}-{0[1]}".format
)
def image_and_user(request):
    """Options of `docker()` for each kind of image, as the default user and as root."""
    image, user = request.param
    return {"image": f"reeval-test-{image}", "user": user}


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
def killed_host(tmp_path, monkeypatch, eventually):
    """Kill a host that has a sandbox, a snapshot and an orphan, and wait for all three to go."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    orphan = uuid.uuid4().hex

    def is_running():
        return orphan.encode() in subprocess.check_output(["ps", "-Aww", "-o", "args="])

    async def killed_host(backend):
        host = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HOST, backend, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        host.stdin.write(f"{orphan}\n".encode())
        assert await host.stdout.readline() == b"ready\n"
        assert {path.name.split("-")[1] for path in tmp_path.iterdir()} == {"frozen", "sandbox"}
        await eventually(is_running)
        host.kill()
        await host.communicate()
        await eventually(lambda: not any(tmp_path.iterdir()))
        assert not is_running()

    return killed_host
