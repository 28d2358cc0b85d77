import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.spec.backend import ImageLayer
from pytest_reeval.spec.errors import Code, ReevalError

HOST = """
import asyncio
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.sandbox import Sandbox

async def main():
    backend = FakeSandbox()
    sandbox = await Sandbox.start(backend, await backend.prepare([], None), trace=lambda *_: None)
    done = await sandbox.exec("sleep 600 & echo $!")
    print(sandbox.workspace, done.stdout.decode(), flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    return bool(state.strip().split(b"Z")[0])


async def test_closing_removes_its_folder_and_processes_and_no_others(start, sh):
    sandboxes = [await start(FakeSandbox()) for _ in range(2)]
    script = "mkdir -p locked/in; chmod 500 locked; sleep 600 & echo $!"
    pids = [(await sh(sandbox, script)).strip() for sandbox in sandboxes]
    await sandboxes[0].close()
    assert [is_running(pid) for pid in pids] == [False, True]
    assert [Path(sandbox.workspace).parents[1].exists() for sandbox in sandboxes] == [False, True]


async def test_a_killed_host_leaves_nothing(tmp_path, eventually):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, stdout=subprocess.PIPE, env=env
    )
    workspace, pid = (await host.stdout.readline()).decode().split()
    assert Path(workspace).is_relative_to(tmp_path.resolve())
    assert is_running(pid)
    host.kill()
    await host.communicate()
    await eventually(lambda: not any(tmp_path.iterdir()))
    assert not is_running(pid)


async def test_it_cannot_install_anything(host):
    with pytest.raises(ReevalError, match=r"cannot install the x CLI\. Use docker") as raised:
        await FakeSandbox().prepare([ImageLayer(title="the x CLI", run=("true",))], host)
    assert raised.value.code is Code.UNSUPPORTED


async def test_a_cancelled_start_leaves_nothing(start, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for steps in range(1, 9):
        starting = asyncio.create_task(start(FakeSandbox()))
        for _ in range(steps):
            await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        assert not any(tmp_path.iterdir())
