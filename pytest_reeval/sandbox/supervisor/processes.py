"""Which processes came from which command, and how to end them all.

A process can leave its parent, group and session, and can clear its environment. What it keeps
through all of that is its resource limits. So a command's number is put in the limit on file
locks, which Linux has long ignored, and read back from /proc. Elsewhere, a tree is a process group.
"""

from __future__ import annotations

import os
import resource
import sys
import time

from .constants import DEATH_TIMEOUT
from .paths import contents

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
else:
    import _signal as signal

RLIMIT_LOCKS = 10

_ON_LINUX = sys.platform == "linux"

_ours = 0
"""The upper half of each tag, which tells this sandbox from others on the same machine."""

_adopts_orphans = False
_groups: dict[int, int] = {}


def begin(*, adopts_orphans: bool) -> None:
    global _ours, _adopts_orphans
    _ours = int.from_bytes(os.urandom(4), "big") >> 2 | 1 << 29
    _adopts_orphans = adopts_orphans


def plant(tree: int) -> None:
    """Make the calling process the root of a tree."""
    os.setsid()
    tag(tree)


def tag(tree: int | None) -> None:
    """Put the calling process, and what it starts from now on, in a tree or in none."""
    if _ON_LINUX:
        limit = resource.RLIM_INFINITY if tree is None else _ours << 32 | tree
        resource.setrlimit(RLIMIT_LOCKS, (limit, resource.RLIM_INFINITY))


def watch(tree: int, pid: int) -> None:
    if not _ON_LINUX:
        _groups[-pid] = tree


def living() -> dict[int, int]:
    """The tree of each running process, by the number that `os.kill` takes."""
    if not _ON_LINUX:
        for group in [group for group in _groups if not send(group, 0)]:
            del _groups[group]
        return dict(_groups)
    if _adopts_orphans and not _has_children():
        return {}  # Which spares a look at every process of the machine.
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        tag = contents(f"/proc/{pid}/limits").partition(b"Max file locks")[2].split()[:1]
        if tag and tag[0].isdigit() and int(tag[0]) >> 32 == _ours and _is_running(pid):
            found[int(pid)] = int(tag[0]) & 0xFFFFFFFF
    return found


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_running(pid: str) -> bool:
    status = contents(f"/proc/{pid}/status")
    # A process whose first thread has ended shows as a zombie while its other threads run.
    return bool(status) and not (b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status)


def kill(is_doomed: Callable[[int], bool]) -> None:
    """Kill whole trees, and return when they are dead."""

    def doomed() -> set[int]:
        return {pid for pid, tree in living().items() if is_doomed(tree)}

    deadline = time.monotonic() + DEATH_TIMEOUT
    # Stopped first, or else a fork bomb would fill each place that a kill frees.
    stopped: set[int] = set()
    while (fresh := doomed() - stopped) and time.monotonic() < deadline:
        stopped.update(pid for pid in fresh if send(pid, signal.SIGSTOP))
    deadline = time.monotonic() + DEATH_TIMEOUT
    while stopped and time.monotonic() < deadline:
        for pid in stopped:
            send(pid, signal.SIGKILL)
        time.sleep(0.001)
        stopped = doomed()


def largest() -> int | None:
    """The tree with the most threads, which is what the process limit counts."""
    sizes: dict[int, int] = {}
    for pid, tree in living().items():
        threads = contents(f"/proc/{pid}/status").partition(b"\nThreads:")[2].split()[:1]
        sizes[tree] = sizes.get(tree, 0) + sum(map(int, threads))
    return max(sizes, key=sizes.__getitem__, default=None)


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True
