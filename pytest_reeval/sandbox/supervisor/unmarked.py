"""A rough look at what marks leave out: enough to tell that it changed, and not how."""

from __future__ import annotations

import os

from .files import CACHE_FOLDERS, entries
from .place import Place
from .terms import IN_TMP, MAX_PATHS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator

MAX_ENTRIES = 1000
"""How much of one folder is looked at, the shallowest first."""

MAX_OUTSIDE = 200
"""How many names of the home folder are looked at, and of the temporary one."""

_SHARED_IN_HOME = (b".config", b".local", b".local/share", b".local/state")
_OF_NO_ACCOUNT = b"""
    cache .npm .reeval
    antigravity claude codex copilot cursor gemini goose grok grove opencode .pi
""".split()
"""In the names of caches, and of what agents keep for themselves, which every turn changes."""


def glance(place: Place, left_out: Iterable[bytes], covered: Container[bytes]) -> dict[bytes, int]:
    """A number for how each path looks now. A folder's path ends with a slash."""
    looks = {path.rstrip(b"/"): tuple(_look(path, covered)) for path in left_out}
    looks[b".git"] = tuple(_look_at_repository())
    for shown, folder in ((b"~/", place.home), (IN_TMP.encode(), place.tmp)):
        top = os.fsencode(folder) + b"/"
        for name in _names_in(top, b""):
            looks[shown + name.rstrip(b"/")] = tuple(_look(top + name, ()))
    return {path: hash(look) for path, look in looks.items() if look}


def changed(before: dict[bytes, int], after: dict[bytes, int]) -> list[bytes]:
    paths = {path for path, _ in before.items() ^ after.items()}
    return sorted(paths, key=lambda path: (path.startswith(IN_TMP.encode()), path))[:MAX_PATHS]


def _names_in(top: bytes, folder: bytes) -> Iterator[bytes]:
    for entry in sorted(entries(top + folder), key=lambda entry: entry.name)[:MAX_OUTSIDE]:
        name = folder + entry.name
        if any(part in entry.name for part in _OF_NO_ACCOUNT):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield name
        elif name in _SHARED_IN_HOME:
            yield from _names_in(top, name + b"/")
        else:
            yield name + b"/"


def _look(top: bytes, covered: Container[bytes]) -> Iterator[int]:
    paths = [top]
    for path in paths:
        if not path.endswith(b"/"):
            if path not in covered:
                yield from _stamp(path)
        elif len(paths) < MAX_ENTRIES:
            for entry in entries(path)[: MAX_ENTRIES - len(paths)]:
                if not entry.is_dir(follow_symlinks=False):
                    paths.append(entry.path)
                elif entry.name not in CACHE_FOLDERS:
                    # Not its time, which a new cache folder in it would change.
                    yield entry.inode()
                    paths.append(entry.path + b"/")


def _look_at_repository() -> Iterator[int]:
    """What a commit or staging changes. Of the index only its size: `git status` rewrites it."""
    yield from _stamp(b".git/index")[1:2]
    objects = sorted(entry.path for entry in entries(b".git/objects/"))[:MAX_ENTRIES]
    for path in (b".git/HEAD", b".git/logs/HEAD", *objects):
        yield from _stamp(path)


def _stamp(path: bytes) -> tuple[int, ...]:
    try:
        found = os.lstat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns
