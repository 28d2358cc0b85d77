"""With an sshd of the tests' own on loopback, in front of the engine."""

import asyncio
import getpass
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import Docker, ssh
from pytest_reeval.sandbox.docker.engine import connect, socket_path

from ...support import SSHD, free_port, ssh_key, wait_until


@pytest.fixture
def sshd(require, docker_engine, tmp_path, monkeypatch):
    """Its address. The `ssh` on the PATH knows it, and has the key of this user."""
    engine = socket_path(docker_engine)
    require(os.path.exists(SSHD) and engine, "needs sshd, and an engine at a unix:// address")
    for key in ("host", "user"):
        ssh_key(tmp_path / key)
    port = free_port()
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh").write_text(
        f"#!/bin/sh\nexec {shutil.which('ssh')} -F none -i {tmp_path}/user -oIdentitiesOnly=yes "
        f'-oUserKnownHostsFile={tmp_path}/known "$@"'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(
        "pytest_reeval.sandbox.docker.cleanup.clean_up_if_killed", lambda kind, host: None
    )
    (tmp_path / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {tmp_path}/user.pub\nAuthenticationMethods publickey\n"
        f"SetEnv DOCKER_HOST=unix://{engine} HOME={tmp_path}\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    command = [SSHD, "-De", "-f", tmp_path / "config"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in server.stderr.readline()
            yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        finally:
            ssh.close_all()
            server.terminate()


def refusal(address):
    with pytest.raises(ReevalError) as raised:
        connect(address)
    assert raised.value.code is Code.ENGINE_UNAVAILABLE
    return raised.value.message


async def test_more_sandboxes_than_an_sshd_allows_sessions(sshd, start, plain):
    backend = Docker(image=plain.image, host=sshd)
    sandboxes = await asyncio.gather(*(start(backend) for _ in range(11)))
    data = bytes(range(256)) * 8000
    assert (await sandboxes[-1].exec("cat", stdin=data)).stdout == data
    await asyncio.gather(*(sandbox.close() for sandbox in sandboxes))


async def test_a_connection_that_is_cut_is_made_again(sshd, start, plain, eventually):
    backend = Docker(image=plain.image, host=sshd)
    sandbox = await start(backend)
    tunnel, path = ssh._tunnels[sshd]
    os.killpg(tunnel.pid, signal.SIGTERM)
    with pytest.raises(ReevalError, match="the sandbox died"):
        await sandbox.exec("sleep 600")

    await eventually(lambda: ssh._tunnels.get(sshd, (tunnel, path))[1] != path)
    assert await asyncio.to_thread(lambda: backend.client().ping())


def test_a_killed_process_leaves_no_connection(sshd, docker_engine):
    script = (
        "import sys; from pytest_reeval.sandbox.docker.ssh import forward; "
        "print(forward(sys.argv[1]), flush=True); input()"
    )
    command = [sys.executable, "-c", script, sshd + socket_path(docker_engine)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        path = Path(host.stdout.readline().decode().strip())
        assert path.is_socket()
        assert path.parent.stat().st_mode & 0o777 == 0o700
        host.kill()
    wait_until(lambda: not path.parent.exists())


def test_what_goes_wrong_is_told(sshd, tmp_path, monkeypatch):
    assert refusal(f"{sshd}{tmp_path}/no.sock").startswith("Docker does not answer behind ssh://")
    assert "write it as ssh://[USER@]HOST" in refusal("ssh://")
    (tmp_path / "user.pub").write_text("")
    for address in (sshd, f"{sshd}{tmp_path}/other.sock"):
        assert refusal(address).startswith(f"cannot log in to {address} (")
        assert "Permission denied" in refusal(address)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    for address in (sshd, f"{sshd}{tmp_path}/other.sock"):
        assert "needs the ssh command" in refusal(address)
