"""Functions that record the workspace as a git tree, reading only the files that changed.

Git's own index is not used. It misses an edit that keeps a file's size and mtime within the second,
and it treats every file of a snapshot as changed.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import stat

from ..constants import TOO_LARGE
from ..files import open_regular
from ..paths import SandboxPaths, contents
from . import store, unmarked
from .tracked_files import TrackedFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

    Signature = tuple[int, int, int, int]

MAX_FILE_BYTES = 100 << 20

MAX_COPIES, MAX_COPIED_BYTES = 1000, 32 << 20
"""The limits on copies of the ignored files that changed. The smallest are copied first."""


def state_file(sandbox: SandboxPaths) -> str:
    return os.path.join(sandbox.private, "state")


class _MarkState:
    """What the last mark saved. It stays locked for as long as this object exists."""

    def __init__(self, sandbox: SandboxPaths) -> None:
        os.umask(0o077)
        os.chdir(sandbox.workspace)
        self._path = state_file(sandbox)
        self._lock = open(os.path.join(sandbox.private, "lock"), "ab", buffering=0)  # noqa: SIM115
        lock = self._lock.fileno()
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.utime(lock)
        self.now = os.fstat(lock).st_ctime_ns
        """The time by the file system's clock, which ticks only every few milliseconds."""

        saved = contents(self._path)
        tree, signatures, tracked, stamps, times = (
            marshal.loads(saved) if saved else (store.EMPTY_TREE, {}, {}, None, (0, 0))
        )
        self.tree: bytes = tree
        self.signatures: dict[bytes, Signature | None] = signatures
        """Each file's size, times and inode when it was read. None means to read it again."""
        self.tracked = TrackedFiles(sandbox, tracked)
        self.stamps: unmarked.Stamps | None = stamps
        """The stamps of the files that the mark left out, or None before the first mark."""
        self.times: tuple[int, int] = times
        """When the last two marks began."""

    def save(self) -> None:
        with open(f"{self._path}.new", "wb") as file:
            saved = self.tree, self.signatures, self.tracked.save(), self.stamps, self.times
            marshal.dump(saved, file)
        os.replace(f"{self._path}.new", self._path)


def _sign(found: os.stat_result) -> Signature:
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _sign_path(path: bytes) -> Signature | None:
    try:
        return _sign(os.lstat(path))
    except OSError:
        return None


def mark(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO, submodules: list[bytes]) -> None:
    """Record the workspace, and print the tree's id and the changes to unmarked files.

    The id is followed by the ignored names, each after a slash. Then come the changes since the
    last mark, each after a NUL.
    """
    state = _MarkState(sandbox)
    files = state.tracked.files(submodules)
    known = state.signatures
    gone = known.keys() - files.keys()
    changed = [path for path, found in files.items() if known.get(path) != _sign(found)]
    owner = sandbox.user.uid if sandbox.has_own_user else os.stat(".").st_uid
    state.times = state.times[1], state.now

    def edits() -> Iterator[bytes]:
        for path in gone:
            del known[path]
            yield store.delete(path)
        for path in changed:
            found = files[path]
            # A file that changed in this clock tick can change again with the same signature.
            known[path] = _sign(found) if found.st_ctime_ns < state.now else None
            yield from _record(path, found, owner)

    if gone or changed:
        state.tree = store.build_tree(sandbox, edits(), state.tree)
    earlier = state.stamps
    state.stamps = unmarked.scan(sandbox, state.tracked, files, earlier or {}, state.now)
    changes = [] if earlier is None else list(unmarked.changed(earlier, state.stamps))
    _copy(sandbox, {path: new for _, new, path in changes if new != b"-"}, owner)
    head = b"/".join((state.tree, *state.tracked.ignored_names))
    # The state is saved last, so that a second run after an interruption prints the same changes.
    out.write(b"\0".join((head, *map(b" ".join, changes))))
    state.save()


def empty_folders(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Print the empty folders that the last mark found, each followed by a slash and a NUL."""
    out.writelines(path + b"\0" for path in _MarkState(sandbox).tracked.empty_folders)


def changed_system_folders(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Print the names in "/" below which something has changed since the last mark but one."""
    names = unmarked.changed_in_system(sandbox, _MarkState(sandbox).times[0])
    out.writelines(name + b"\0" for name in names)


def copy_of(sandbox: SandboxPaths, path: bytes, version: bytes) -> str:
    """Return the path at which the mode and contents of an ignored file are kept, if they are."""
    return os.path.join(sandbox.private, f"copy-{hash((path, version))}")


def _copy(sandbox: SandboxPaths, versions: dict[bytes, bytes], owner: int) -> None:
    """Copy changed ignored files, so that a seal gets them as the agent left them."""
    in_workspace = (path for path in versions if not path.startswith(b"~/"))
    paths = (path for path in in_workspace if not unmarked.is_in_tool_folder(path))
    sizes = sorted((signature[0], path) for path in paths if (signature := _sign_path(path)))
    room = MAX_COPIED_BYTES
    for size, path in sizes[:MAX_COPIES]:
        if (room := room - size) < 0:
            return
        # The file may be gone by now, and the sandbox's health check reports a full disk.
        try:
            mode = os.lstat(path).st_mode
            data = _link_target(path) if stat.S_ISLNK(mode) else _file_contents(path, owner)
            if data is not None:
                with open(new := os.path.join(sandbox.private, "copy"), "wb") as file:
                    file.write(marshal.dumps((mode, data)))
                os.replace(new, copy_of(sandbox, path, versions[path]))
        except OSError:
            continue


def _record(path: bytes, found: os.stat_result, owner: int) -> Iterator[bytes]:
    if stat.S_ISLNK(found.st_mode):
        mode, data = b"120000", _link_target(path)
    else:
        mode = b"100755" if found.st_mode & stat.S_IXUSR else b"100644"
        data = _file_contents(path, owner)
    if data is not None:
        yield store.put(path, mode, b"inline") + b"data %d\n" % len(data)
        yield data


def _link_target(path: bytes) -> bytes | None:
    # Newer versions of git refuse to store a symlink of this name.
    if os.path.basename(path).lower() == b".gitmodules":
        return None
    try:
        return os.readlink(path)
    except OSError:
        return None


def _file_contents(path: bytes, owner: int) -> bytes | None:
    file = open_regular(path, os.O_NOFOLLOW)
    if not file:
        return None
    with file:
        found = os.fstat(file.fileno())
        # The supervisor can read anything, so make sure that the agent could read this file too.
        if owner not in (0, found.st_uid) and not found.st_mode & stat.S_IROTH:
            return None
        if found.st_size > MAX_FILE_BYTES:
            return b"%s %d bytes, changed at %d\n" % (TOO_LARGE, found.st_size, found.st_ctime_ns)
        return file.read(found.st_size)


def before_freeze(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Drop the signatures that are out of date, so that `after_restore` can trust the rest."""
    state = _MarkState(sandbox)
    state.signatures = {
        path: old if old == _sign_path(path) else None for path, old in state.signatures.items()
    }
    state.save()


def after_restore(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Learn the files' new inodes and times in a sandbox that started from a snapshot.

    The host calls this before any command has run.
    """
    state = _MarkState(sandbox)
    for path, old in state.signatures.items():
        new = _sign_path(path)
        # An image keeps an mtime only to the second.
        is_same = old and new and old[0] == new[0] and abs(old[1] - new[1]) < 10**9
        state.signatures[path] = new if is_same else None
    state.tracked.dependencies = state.stamps = None
    state.save()
