"""Keeps commands away from the supervisor's process, even those that run as its own user."""

from __future__ import annotations

import os
import sys

from .processes import signal

_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
_CAP_SETPCAP = 8
_CAPABILITY_VERSION = 0x20080522
_NO_GROUP = 65533


def protect_from_own_user() -> None:
    """Keep commands of the same user from interrupting the supervisor or reading its memory.

    They cannot reach its open files through /proc either. Root could only with CAP_SYS_PTRACE,
    which no sandbox has.
    """
    import ctypes

    # A first process receives only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)):
        sys.exit("cannot protect the supervisor")


def protect_from_root() -> None:
    # Only a process whose ids all match may lower another's resource limits, which would end it.
    os.setresgid(0, 0, _NO_GROUP)
    protect_from_own_user()


def drop_reserved_capability() -> None:
    """Give up CAP_SETPCAP for good, in a process that is about to run a command as root.

    Linux lets no process trace another that has a capability that it lacks, or open that one's
    files in /proc. This protects the supervisor's git, which cannot protect itself.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    failed = libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_SETPCAP)) or libc.capget(header, sets)
    for index in range(3):  # These are the effective, permitted and inheritable sets.
        sets[index] &= ~(1 << _CAP_SETPCAP)
    if failed or libc.capset(header, sets):
        raise RuntimeError("cannot run a command as root, as the sandbox lacks CAP_SETPCAP")
