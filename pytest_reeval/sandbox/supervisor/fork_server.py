"""Supervisors for folders of the host's own machine, as forks of one interpreter.

Starting Python takes longer than all else that a scripted attempt does there.
"""

from __future__ import annotations

import _socket
import gc
import marshal
import os
import sys

from . import main
from .files import remove_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import NoReturn
else:
    import _signal as signal

_PR_SET_CHILD_SUBREAPER = 36

try:
    import ctypes

    _prctl = ctypes.CDLL(None).prctl
except (ImportError, AttributeError):  # Only Linux has it.
    _prctl = None  # type: ignore[assignment]


def serve() -> NoReturn:
    """Each byte on stdin comes with a socket, and is sent back once that has arrived."""
    requests = _socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Or each fork would copy every page that the collector looks at.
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
    os.dup(1)  # A shell removes what is left once nothing holds this pipe any more.
    os.dup2(channel, 0)
    os.dup2(channel, 1)
    os.close(channel)
    is_reaper = _prctl is not None and not _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        root, variables = marshal.load(sys.stdin.buffer)
        marshal.load(sys.stdin.buffer)  # The source, which is loaded here already.
    except EOFError:
        os._exit(0)
    os.environ.clear()
    os.environ.update(variables)
    main.supervise(root, adopts_orphans=is_reaper)
    try:
        remove_folder(root)
    finally:
        os._exit(0)  # What could not be removed is left to a shell.
