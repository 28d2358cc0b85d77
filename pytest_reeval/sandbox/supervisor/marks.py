"""Functions that record the workspace as a git tree, reading only the files that changed.

Git's own index will not do for that. It misses an edit that keeps a file's size and mtime within
the second, and it takes every file of a frozen image for changed.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import stat

from . import store, unmarked
from .constants import TOO_LARGE
from .files import open_regular
from .paths import SandboxPaths, contents
from .tracked_files import TrackedFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

    Signature = tuple[int, int, int, int]

MAX_FILE_SIZE = 100 << 20

MAX_COPIES, MAX_COPIED_SIZE = 1000, 32 << 20
"""Of the ignored files that changed since the last mark, so many are copied, the smallest first."""


def state_file(place: SandboxPaths) -> str:
    return os.path.join(place.private, "state")


class _State:
    """The last mark, held under a lock for as long as this object lasts."""

    def __init__(self, place: SandboxPaths) -> None:
        os.umask(0o077)
        os.chdir(place.workspace)
        self._path = state_file(place)
        self._lock = open(os.path.join(place.private, "lock"), "ab", buffering=0)  # noqa: SIM115
        lock = self._lock.fileno()
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.utime(lock)
        self.now = os.fstat(lock).st_ctime_ns
        """By the file system's clock, which ticks only every few milliseconds."""

        saved = contents(self._path)
        tree, signatures, scope, looks = (
            marshal.loads(saved) if saved else (store.EMPTY_TREE, {}, {}, None)
        )
        self.tree: bytes = tree
        self.signatures: dict[bytes, Signature | None] = signatures
        """For each file in the tree, how it looked when it was read. None to read it again."""
        self.scope = TrackedFiles(place, scope)
        self.looks: unmarked.Looks | None = looks
        """How what the mark left out looked. None before a sandbox's first mark."""

    def save(self) -> None:
        with open(f"{self._path}.new", "wb") as file:
            file.write(marshal.dumps((self.tree, self.signatures, self.scope.save(), self.looks)))
        os.replace(f"{self._path}.new", self._path)


def _sign(found: os.stat_result) -> Signature:
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _sign_path(path: bytes) -> Signature | None:
    try:
        return _sign(os.lstat(path))
    except OSError:
        return None


def mark(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Print the tree's id, then each change outside it since the last mark, with NULs between.

    The id is followed by the ignored names, each after a slash.
    """
    state = _State(place)
    files = state.scope.files()
    known = state.signatures
    gone = known.keys() - files.keys()
    changed = [path for path, found in files.items() if known.get(path) != _sign(found)]
    owner = os.stat(".").st_uid

    def edits() -> Iterator[bytes]:
        for path in gone:
            del known[path]
            yield store.delete(path)
        for path in changed:
            found = files[path]
            # A file that changed in this tick of the clock can change again and look the same.
            known[path] = _sign(found) if found.st_ctime_ns < state.now else None
            yield from _record(path, found, owner)

    if gone or changed:
        state.tree = store.build_tree(place, edits(), state.tree)
    earlier = state.looks
    state.looks = unmarked.look(place, state.scope, files, earlier or {}, state.now)
    changes = [] if earlier is None else list(unmarked.changed(earlier, state.looks))
    _copy(place, {path: new for _, new, path in changes if new != b"-"}, owner)
    head = b"/".join((state.tree, *state.scope.ignored_names))
    # Before it is saved, so that the changes are still there if this has to be run again.
    out.write(b"\0".join((head, *map(b" ".join, changes))))
    state.save()


def empty_folders(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Print those that the last mark found, each with a slash and a NUL after it."""
    out.writelines(path + b"\0" for path in _State(place).scope.empty_folders)


def copy_of(place: SandboxPaths, path: bytes, version: bytes) -> str:
    """Where the mode and the contents of an ignored file are, if they were kept."""
    return os.path.join(place.private, f"copy-{hash((path, version))}")


def _copy(place: SandboxPaths, versions: dict[bytes, bytes], owner: int) -> None:
    """A seal wants them as the agent left them, whatever the eval does to them afterwards."""
    paths = (path for path in versions if not (path[:2] == b"~/" or unmarked.is_a_tools(path)))
    sizes = sorted((signature[0], path) for path in paths if (signature := _sign_path(path)))
    room = MAX_COPIED_SIZE
    for size, path in sizes[:MAX_COPIES]:
        if (room := room - size) < 0:
            return
        # The file may be gone by now. And a full disk is for the sandbox's health check to tell.
        try:
            mode = os.lstat(path).st_mode
            data = _link_target(path) if stat.S_ISLNK(mode) else _file_contents(path, owner)
            if data is not None:
                with open(new := os.path.join(place.private, "copy"), "wb") as file:
                    file.write(marshal.dumps((mode, data)))
                os.replace(new, copy_of(place, path, versions[path]))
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
    # Newer versions of git refuse to store this one.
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
        # This function may read anything, so it checks that it was not led to someone else's file.
        if found.st_uid != owner and not found.st_mode & stat.S_IROTH:
            return None
        if found.st_size > MAX_FILE_SIZE:
            return b"%s %d bytes, changed at %d\n" % (TOO_LARGE, found.st_size, found.st_ctime_ns)
        return file.read(found.st_size)


def before_freeze(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Keep only the signatures that still hold, so that `after_thaw` can believe them."""
    state = _State(place)
    state.signatures = {
        path: old if old == _sign_path(path) else None for path, old in state.signatures.items()
    }
    state.save()


def after_thaw(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Learn the inodes and times that copying gave the files, before any command has run."""
    state = _State(place)
    for path, old in state.signatures.items():
        new = _sign_path(path)
        # An image keeps an mtime only to the second.
        is_same = old and new and old[0] == new[0] and abs(old[1] - new[1]) < 10**9
        state.signatures[path] = new if is_same else None
    state.scope.dependencies = state.looks = None
    state.save()
