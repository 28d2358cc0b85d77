"""The host's end of the process that forks the supervisors of fake sandboxes."""

from __future__ import annotations

import atexit
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox import bootstrap
from pytest_reeval.sandbox.local import shells

_PROGRAM = """\
import sys
sys.path.append(sys.argv[1])
from supervisor import fork_server
fork_server.serve()
"""
_COMMAND = (
    sys.executable,
    *bootstrap.PYTHON_OPTIONS,
    "-c",
    _PROGRAM,
    os.path.dirname(bootstrap.__file__),
)


class _ForkServer:
    """Its folders share a prefix, by which they are removed if all else has been killed."""

    def __init__(self) -> None:
        self.tempdir = tempfile.gettempdir()
        self._prefix = f"reeval-sandbox-{secrets.token_hex(4)}"
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                _COMMAND,
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                env={},
                cwd="/",
                start_new_session=True,
            )
        assert self._process.stdout
        with self._process.stdout as held_by_all:
            stem = os.path.join(self.tempdir, self._prefix)
            self._shell = shells.remove_all_after(held_by_all, stem)
        atexit.register(self._wait)

    def fork(self, channel: socket.socket) -> str | None:
        """None if the nursery has been killed."""
        with suppress(ConnectionError):
            socket.send_fds(self._requests, [b"+"], [channel.fileno()])
            # macOS can lose a socket that its sender closes before it has arrived.
            if self._requests.recv(1):
                return shells.new_folder(self._prefix)
        return None

    def close(self) -> None:
        """The supervisors that it has made run on."""
        self._requests.close()

    def _wait(self) -> None:
        self.close()
        with suppress(subprocess.TimeoutExpired):
            for process in (self._process, self._shell):
                process.wait(timeout=1)


_lock = threading.Lock()
_current: _ForkServer | None = None


def fork(channel: socket.socket) -> str:
    """Start a supervisor on this socket, and give a new folder for it. Blocks."""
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
