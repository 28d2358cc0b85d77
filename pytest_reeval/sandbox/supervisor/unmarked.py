"""What marks leave out: enough to tell which files changed."""

from __future__ import annotations

import os
import stat

from .constants import TOOL_FOLDERS
from .files import entries, open_regular
from .paths import SandboxPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator

    from .tracked_files import TrackedFiles

    Looks = dict[bytes, tuple[int, int]]
    """By path, a number for a file's times and size, and one for its version."""

MAX_HASHED_SIZE = 1 << 20
MAX_HASHED_FILES = 200
"""So many small files, the shallowest first, are read. Touching any other counts as a change."""

MAX_HOME_ENTRIES = 1000
"""How many names of the home folder are looked at, and how much of each folder among them."""

_SURELY_TOOLS = TOOL_FOLDERS - {b"venv"}
_SHARED_IN_HOME = (b".config", b".local", b".local/share", b".local/state")
_OF_NO_ACCOUNT = b"""
    cache .npm .reeval
    antigravity claude codex copilot cursor gemini goose grok grove opencode .pi
""".split()
"""In the names of caches, and of what agents keep for themselves, which every turn changes."""


def look(
    place: SandboxPaths, scope: TrackedFiles, covered: Container[bytes], known: Looks, now: int
) -> Looks:
    """Each of the workspace's files that no mark covers, and each name in the home folder.

    The empty folders that it meets are added to the scope's.
    """
    looks: Looks = {}
    room = MAX_HASHED_FILES
    for path, found in _walk(scope.left_out(), scope.empty_folders):
        if path in covered:
            continue
        stamp = hash((found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino))
        old_stamp, version = known.get(path, (0, 0))
        if path == b".git/index":
            version = found.st_size  # Even `git status` rewrites it.
        elif stamp != old_stamp:
            may_read = room > 0 or version != old_stamp
            version = stamp
            if may_read and found.st_size <= MAX_HASHED_SIZE and not is_a_tools(path):
                room -= 1
                version = _hash(path, found) or stamp
                # A file that changed in this tick of the clock can change again and look the same.
                stamp = stamp if found.st_ctime_ns < now else 0
        looks[path] = stamp, version
    home = os.fsencode(place.home) + b"/"
    for name in _names_in(home, b""):
        files = zip(range(MAX_HOME_ENTRIES), _walk([home + name], []))
        if times := tuple((path, found.st_ctime_ns) for _, (path, found) in files):
            looks[b"~/" + name.rstrip(b"/")] = 0, hash(times)
    return looks


def changed(before: Looks, after: Looks) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each path whose version differs, after its two versions. No file at all has the version -."""
    if before == after:
        return
    for path in sorted({path for path, _ in before.items() ^ after.items()}):
        old, new = (b"%d" % side[path][1] if path in side else b"-" for side in (before, after))
        if old != new:
            yield old, new, path


def _walk(tops: Iterable[bytes], empty: list[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
    """The files at or below these paths, the shallowest first. A folder's ends with a slash."""
    paths = list(tops)
    for path in paths:
        if path.endswith(b"/"):
            if not (inside := entries(path)) and not is_a_tools(path):
                empty.append(path)
            for entry in inside:
                paths.append(entry.path + b"/" * entry.is_dir(follow_symlinks=False))
            continue
        try:
            yield path, os.lstat(path)
        except OSError:
            continue


def is_a_tools(path: bytes) -> bool:
    # A package may be called venv too. A virtual environment has site-packages for its bulk.
    return not _SURELY_TOOLS.isdisjoint(path.split(b"/"))


def _hash(path: bytes, found: os.stat_result) -> int | None:
    if not (file := open_regular(path, os.O_NOFOLLOW)):
        return None
    with file:
        return hash((file.read(MAX_HASHED_SIZE), found.st_mode & stat.S_IXUSR))


def _names_in(top: bytes, folder: bytes) -> Iterator[bytes]:
    for entry in sorted(entries(top + folder), key=lambda entry: entry.name)[:MAX_HOME_ENTRIES]:
        name = folder + entry.name
        if any(part in entry.name for part in _OF_NO_ACCOUNT):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield name
        elif name in _SHARED_IN_HOME:
            yield from _names_in(top, name + b"/")
        else:
            yield name + b"/"
