"""Detects changes to the files that marks leave out, without storing their contents."""

from __future__ import annotations

import os
import stat

from ..constants import TOOL_FOLDERS
from ..files import entries, open_regular
from ..paths import SandboxPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator

    from .tracked_files import TrackedFiles

    Stamps = dict[bytes, tuple[int, int]]
    """For each path, a hash of the file's times and size, and a number for its version."""

MAX_HASHED_BYTES = 1 << 20
MAX_HASHED_FILES = 200
"""How many small files are read, the shallowest first. Any other changes when it is touched."""

MAX_HOME_ENTRIES = 1000
"""How many names in the home folder are looked at, and how many files below each."""

MAX_SYSTEM_ENTRIES = 200_000
"""How many files of the system are looked at. A folder that has further ones counts as changed."""

_CERTAIN_TOOL_FOLDERS = TOOL_FOLDERS - {b"venv"}
_SHARED_IN_HOME = (b".config", b".local", b".local/share", b".local/state")
_SKIPPED_IN_HOME = b"""
    cache .npm .reeval
    antigravity claude codex copilot cursor gemini goose grok grove opencode .pi
""".split()
"""Parts of the names of caches and of agents' own state, which every turn changes."""


def scan(
    sandbox: SandboxPaths, tracked: TrackedFiles, covered: Container[bytes], known: Stamps, now: int
) -> Stamps:
    """Stamp each workspace file that no mark covers, and each name in the home folder.

    The empty folders that the scan finds are added to `tracked.empty_folders`.
    """
    stamps: Stamps = {}
    room = MAX_HASHED_FILES
    for path, found in _walk(tracked.left_out(), tracked.empty_folders):
        if path in covered:
            continue
        stamp = hash((found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino))
        old_stamp, version = known.get(path, (0, 0))
        if path == b".git/index":
            version = found.st_size  # Even `git status` rewrites the index.
        elif stamp != old_stamp:
            may_read = room > 0 or version != old_stamp
            version = stamp
            if may_read and found.st_size <= MAX_HASHED_BYTES and not is_in_tool_folder(path):
                room -= 1
                version = _hash(path, found) or stamp
                # A file that changed in this clock tick can change again with the same stamp.
                stamp = stamp if found.st_ctime_ns < now else 0
        stamps[path] = stamp, version
    home, workspace = os.fsencode(sandbox.home) + b"/", os.fsencode(sandbox.workspace) + b"/"
    for name in _names_in(home, b""):
        files = zip(range(MAX_HOME_ENTRIES), _walk([home + name], [], but=workspace))
        if times := tuple((path, found.st_ctime_ns) for _, (path, found) in files):
            stamps[b"~/" + name.rstrip(b"/")] = 0, hash(times)
    return stamps


def changed(before: Stamps, after: Stamps) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Yield the old version, new version and path of each change.

    A missing file's version is "-".
    """
    if before == after:
        return
    for path in sorted({path for path, _ in before.items() ^ after.items()}):
        old, new = (b"%d" % side[path][1] if path in side else b"-" for side in (before, after))
        if old != new:
            yield old, new, path


def changed_in_system(sandbox: SandboxPaths, since: int) -> Iterator[bytes]:
    """Yield each path in "/" with a change below it, outside the folders that every agent has."""
    own = (sandbox.workspace, sandbox.home, sandbox.tmp, "/reeval", "/proc", "/sys", "/dev")
    skipped, room = set(map(os.fsencode, own)), MAX_SYSTEM_ENTRIES
    for top in sorted(entries(b"/"), key=lambda entry: entry.name):
        if top.is_dir(follow_symlinks=False) and os.statvfs(top).f_flag & os.ST_RDONLY:
            continue
        pending = [top]
        while pending:
            if (entry := pending.pop()).path in skipped:
                continue
            try:
                has_changed = entry.stat(follow_symlinks=False).st_ctime_ns >= since
            except OSError:
                has_changed = True
            if has_changed or (room := room - 1) < 0:
                yield top.path
                break
            if entry.is_dir(follow_symlinks=False):
                pending += entries(entry.path)


def _walk(
    tops: Iterable[bytes], empty: list[bytes], but: bytes = b""
) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yield the files at or below these paths, shallowest first. A folder ends with a slash."""
    paths = list(tops)
    for path in paths:
        if path == but:
            continue
        if path.endswith(b"/"):
            if not (inside := entries(path)) and not is_in_tool_folder(path):
                empty.append(path)
            for entry in inside:
                paths.append(entry.path + b"/" * entry.is_dir(follow_symlinks=False))
            continue
        try:
            yield path, os.lstat(path)
        except OSError:
            continue


def is_in_tool_folder(path: bytes) -> bool:
    # A package may be called venv too, and most of a real one is in site-packages anyway.
    return not _CERTAIN_TOOL_FOLDERS.isdisjoint(path.split(b"/"))


def _hash(path: bytes, found: os.stat_result) -> int | None:
    if not (file := open_regular(path, os.O_NOFOLLOW)):
        return None
    with file:
        return hash((file.read(MAX_HASHED_BYTES), found.st_mode & stat.S_IXUSR))


def _names_in(top: bytes, folder: bytes) -> Iterator[bytes]:
    for entry in sorted(entries(top + folder), key=lambda entry: entry.name)[:MAX_HOME_ENTRIES]:
        name = folder + entry.name
        if any(part in entry.name for part in _SKIPPED_IN_HOME):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield name
        elif name in _SHARED_IN_HOME:
            yield from _names_in(top, name + b"/")
        else:
            yield name + b"/"
