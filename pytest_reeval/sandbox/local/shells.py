"""Temporary folders that shells of their own remove, even if the host is killed. All block."""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL
from typing import IO, Any

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import cleanup

_REMOVE = 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
_RUN_THEN_REMOVE = f'"$@"; {_REMOVE}'
_REMOVE_ALL_AFTER_STDIN = "read nothing; " + _REMOVE.replace('"$0"', '"$0"*')
_REMOVE_AFTER_OWNER = f'(while [ -d "$0" ] && kill -0 "$1"; do sleep 1; done; {_REMOVE}) &'
# The echo fails if the host has died during the copy.
_COPY = f'trap "" PIPE; cp -RPp "$1/." "$0" && echo || {{ {_REMOVE}; exit 1; }}'


def new_folder(prefix: str) -> str:
    return os.path.realpath(tempfile.mkdtemp(prefix=prefix))


def run_then_remove(
    command: Sequence[str], path: str, stdio: socket.socket, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    return _start(_RUN_THEN_REMOVE, path, *command, stdin=stdio, stdout=stdio, env=env)


def remove_all_after(pipe: IO[bytes], stem: str) -> subprocess.Popen[bytes]:
    """Once no process can write to `pipe` any more, remove each path that starts with `stem`."""
    return _start(_REMOVE_ALL_AFTER_STDIN, stem, stdin=pipe, stdout=DEVNULL)


def remove_after_owner(path: str) -> None:
    owner = str(cleanup.image_owner_pid())
    _start(_REMOVE_AFTER_OWNER, path, owner, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL).wait()


def remove(path: str) -> None:
    _start(_REMOVE, path).wait()


def copy(source: str, path: str) -> None:
    copying = _start(_COPY, path, source, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    _, complaint = copying.communicate()
    if copying.returncode:
        reason = complaint.decode(errors="replace").partition("\n")[0]
        raise ReevalError(Code.SANDBOX_FAILED, f"cannot copy the sandbox: {reason}")


def _start(script: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    # Not asyncio's subprocess, which can hang if it is cancelled as it starts.
    command = ["/bin/sh", "-c", script, *arguments]
    return subprocess.Popen(command, cwd="/", start_new_session=True, **options)
