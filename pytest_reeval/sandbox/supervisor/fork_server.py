"""Forks the supervisors of fake sandboxes from one interpreter that has them loaded.

Starting Python takes about 9 ms of CPU more than a fork, which would make a scripted attempt in a
fake sandbox nearly twice as slow.
"""

from __future__ import annotations

import _socket
import marshal
import os
import sys

from . import main
from .files import remove_folder
from .processes import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36

try:
    import ctypes

    _prctl = ctypes.CDLL(None).prctl
except (ImportError, AttributeError):  # Only Linux has prctl.
    _prctl = None  # type: ignore[assignment]


def serve() -> NoReturn:
    """Fork a supervisor for each socket that arrives on stdin, and acknowledge it with a byte."""
    requests = _socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (request := requests.recvmsg(1, _socket.CMSG_SPACE(4)))[0]:
        requests.send(request[0])
        channel = int.from_bytes(request[1][0][2], sys.byteorder)
        if os.fork() == 0:
            requests.close()
            _supervise(channel)
        os.close(channel)
    os._exit(0)


def _supervise(channel: int) -> NoReturn:
    os.setsid()
    os.dup(1)  # A shell removes leftover folders once every copy of this pipe is closed.
    os.dup2(channel, 0)
    os.dup2(channel, 1)
    os.close(channel)
    is_reaper = _prctl is not None and not _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        root, variables = marshal.load(sys.stdin.buffer)
        marshal.load(sys.stdin.buffer)  # Skip the source, which is already loaded.
    except EOFError:
        os._exit(0)
    os.environ.clear()
    os.environ.update(variables)
    main.supervise(root, adopts_orphans=is_reaper)
    try:
        remove_folder(root)
    finally:
        os._exit(0)  # A shell deletes whatever could not be removed.
