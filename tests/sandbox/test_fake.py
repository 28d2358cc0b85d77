import asyncio
import os
import signal
import subprocess
from pathlib import Path

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.spec.backend import ImageLayer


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


async def test_a_killed_host_leaves_nothing(killed_host):
    await killed_host("fake_sandbox")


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


def parent_of(pid):
    return int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pid)]))


async def test_sandboxes_outlive_their_fork_server_and_the_next_gets_a_new_one(
    start, sh, eventually
):
    first = await start(FakeSandbox())
    fork_server = parent_of(int(await sh(first, "echo kept > a; echo $PPID")))
    os.kill(fork_server, signal.SIGKILL)
    await eventually(lambda: not is_running(str(fork_server)))
    assert await sh(await start(FakeSandbox()), "ls; echo new") == "new\n"
    assert await first.read("a") == b"kept\n"


async def test_a_killed_supervisor_leaves_no_folder(sandbox, sh):
    os.kill(int(await sh(sandbox, "echo $PPID")), signal.SIGKILL)
    with pytest.raises(ReevalError, match="the sandbox died"):
        await sandbox.exec("true")
    await sandbox.close()
    assert not Path(sandbox.workspace).parents[1].exists()


async def test_a_shell_removes_the_folders_once_every_python_is_killed(
    start, sh, eventually, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    supervisor = int(await sh(await start(FakeSandbox()), "echo $PPID"))
    assert any(tmp_path.iterdir())
    for pid in (parent_of(supervisor), supervisor):
        os.kill(pid, signal.SIGKILL)
    await eventually(lambda: not any(tmp_path.iterdir()))


async def test_each_sandbox_gets_the_variables_of_its_own_start(start, sh, monkeypatch):
    monkeypatch.setenv("TZ", "UTC-3")
    first = await start(FakeSandbox())
    monkeypatch.delenv("TZ")
    second = await start(FakeSandbox())
    assert [await sh(each, "echo $TZ") for each in (first, second)] == ["UTC-3\n", "\n"]
