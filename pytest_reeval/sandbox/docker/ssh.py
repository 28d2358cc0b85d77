"""Forwards a local socket to an engine behind SSH.

One connection carries every sandbox. `docker system dial-stdio` needs a session for each, and sshd
refuses the eleventh.
"""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import last_line
from pytest_reeval.sandbox.docker.endpoint import DEFAULT_ADDRESS

_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=15", "RequestTTY=no"),
    # The user's own values for these are meant for an interactive shell.
    *("ControlPath=none", "RemoteCommand=none", "ForwardAgent=no", "ForwardX11=no"),
)
_THEN_REMOVE = 'trap : TERM; "$@"; code=$?; command -p rm -r "$0"; exit $code'
_SSH_FAILED = 255
_NO_SSH = 127

_tunnels: dict[str, tuple[subprocess.Popen[bytes], str]] = {}


def forward(address: str) -> str:
    """Return the path of a socket that leads to the engine. It goes when the connection ends."""
    if address in _tunnels and _tunnels[address][0].poll() is not None:
        _close(address)
    if address not in _tunnels:
        _open(address)
    return _tunnels[address][1]


def _open(address: str) -> None:
    remote = unquote(urlsplit(address).path).rstrip("/") or _remote_socket(address)
    # TMPDIR is not used, because on macOS it is too long for the path of a socket.
    folder = tempfile.mkdtemp(prefix="reeval-ssh-", dir="/tmp")
    local = f"{folder}/docker.sock"
    # When this process is killed, stdin closes, and so `cat` and then ssh end.
    command = [*_ssh(address, "-L", f"{local}:{remote}"), "echo ready; cat"]
    with tempfile.TemporaryFile() as stderr:
        tunnel = subprocess.Popen(
            ["/bin/sh", "-c", _THEN_REMOVE, folder, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            # Ctrl-C must leave the tunnel open until the sandboxes are removed.
            start_new_session=True,
        )
        assert tunnel.stdout
        if not any(line.endswith(b"ready\n") for line in tunnel.stdout):
            tunnel.communicate()
            stderr.seek(0)
            raise _failure(address, stderr.read(), tunnel.returncode)
    _tunnels[address] = tunnel, local


def _close(address: str) -> None:
    tunnel, _ = _tunnels.pop(address)
    with tunnel, suppress(ProcessLookupError, PermissionError):
        if tunnel.poll() is None:
            os.killpg(tunnel.pid, signal.SIGTERM)


@atexit.register
def close_all() -> None:
    for address in list(_tunnels):
        _close(address)


def _remote_socket(address: str) -> str:
    """Return the socket that the remote docker command uses, which may be a rootless engine's."""
    ask = "docker context inspect --format '{{.Endpoints.docker.Host}}'"
    try:
        done = subprocess.run([*_ssh(address), ask], input=b"", capture_output=True)
    except FileNotFoundError:
        raise _failure(address, b"", _NO_SSH) from None
    if done.returncode == _SSH_FAILED:
        raise _failure(address, done.stderr, done.returncode)
    answer = last_line(done.stdout)
    return (answer if answer.startswith("unix://") else DEFAULT_ADDRESS).removeprefix("unix://")


def _ssh(address: str, *arguments: str) -> list[str]:
    url = urlsplit(address)
    if not url.hostname or url.password:
        raise ValueError("write it as ssh://[USER@]HOST[:PORT][/SOCKET]")
    return [
        *("ssh", *(f"-o{option}" for option in _OPTIONS), *arguments),
        *(["-l", unquote(url.username)] if url.username else []),
        *(["-p", str(url.port)] if url.port else []),
        *("--", url.hostname),
    ]


def _failure(address: str, stderr: bytes, exit_code: int) -> ReevalError:
    if exit_code == _NO_SSH:
        message = f"{address} needs the ssh command. Install OpenSSH's client."
    else:
        message = (
            f"cannot log in to {address} ({last_line(stderr).rstrip('.')}). Check that ssh gets "
            "there without a question: with a key in its agent, and the host in known_hosts."
        )
    return ReevalError(Code.ENGINE_UNAVAILABLE, message)
