"""The host's end of the server that forks the supervisors of fake sandboxes.

`supervisor/fork_server.py` is the other end, and tells why there is such a server.
"""

from __future__ import annotations

import atexit
import marshal
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox import bootstrap
from pytest_reeval.sandbox.blocking import call
from pytest_reeval.sandbox.local.folder import REMOVE, FolderInstance, new_folder, start_shell

_PROGRAM = """\
import sys
sys.path.append(sys.argv[1])
from supervisor import fork_server
fork_server.serve()
"""
_COMMAND = (sys.executable, *bootstrap.PYTHON_OPTIONS, "-c", _PROGRAM)
_REMOVE_ALL_AFTER_STDIN = "read nothing; " + REMOVE.replace('"$0"', '"$0"*')


class _ForkServer:
    """A running server. Its folders share a prefix, by which a shell removes any that are left."""

    def __init__(self) -> None:
        self.tempdir = tempfile.gettempdir()
        self._prefix = f"reeval-sandbox-{secrets.token_hex(4)}"
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, os.path.dirname(bootstrap.__file__)],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                env={},
                cwd="/",
                start_new_session=True,
            )
        assert self._process.stdout
        # The server and every supervisor hold this pipe, so it ends when the last of them does.
        with self._process.stdout as pipe:
            stem = os.path.join(self.tempdir, self._prefix)
            self._shell = start_shell(_REMOVE_ALL_AFTER_STDIN, stem, stdin=pipe, stdout=DEVNULL)
        atexit.register(self._wait)

    def fork(self, channel: socket.socket) -> str | None:
        """Fork a supervisor and return a new folder for it, or None if the server has died."""
        with suppress(ConnectionError):
            socket.send_fds(self._requests, [b"+"], [channel.fileno()])
            # macOS can lose a socket that its sender closes before it has arrived.
            if self._requests.recv(1):
                return new_folder(self._prefix)
        return None

    def close(self) -> None:
        """End the server. The supervisors that it has forked keep running."""
        self._requests.close()

    def _wait(self) -> None:
        self.close()
        with suppress(subprocess.TimeoutExpired):
            for process in (self._process, self._shell):
                process.wait(timeout=1)


_lock = threading.Lock()
_current: _ForkServer | None = None


async def launch(snapshot: str | None, env: Mapping[str, str]) -> FolderInstance:
    """Fork a supervisor, whose folder is empty or a copy of `snapshot`."""
    instance = FolderInstance()

    def fork() -> None:
        # The path is stored here, since a cancelled call would drop a result.
        instance.path = _fork(stdio)

    async with instance.starting() as stdio:
        await call(fork)
        await instance.restore(snapshot)
        instance.writer.write(marshal.dumps((instance.path, dict(env))))
    return instance


def _fork(channel: socket.socket) -> str:
    """Fork a supervisor on this socket and return its folder, starting a server if need be."""
    global _current
    with _lock:
        if _current:
            if _current.tempdir == tempfile.gettempdir() and (path := _current.fork(channel)):
                return path
            _current.close()
        _current = _ForkServer()
        if path := _current.fork(channel):
            return path
    raise ReevalError(Code.SANDBOX_FAILED, "the sandbox did not start: its first process ended")
