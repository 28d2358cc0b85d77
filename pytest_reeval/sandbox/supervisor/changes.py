"""Functions that read marks back: as a patch, or as a tar."""

from __future__ import annotations

import marshal
import os

from .files import chunks
from .marks import TOO_LARGE
from .place import Place
from .store import build_tree, git, put, records
from .terms import TRUNCATED, WHOLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import BinaryIO

MAX_PATCH_SIZE = 16 << 20

_DIFF = ("diff-tree", "-r", "-z", "--raw", "--no-renames")


def diff(place: Place, stdin: BinaryIO, out: BinaryIO, spans: list[tuple[bytes, bytes]]) -> None:
    """Print git's raw list of changes, a NUL, the patch, and then WHOLE or TRUNCATED."""
    os.umask(0o077)
    os.chdir(place.private)
    is_one_stretch = all(spans[n][1] == spans[n + 1][0] for n in range(len(spans) - 1))
    before, after = (spans[0][0], spans[-1][1]) if is_one_stretch else _combine(place, spans)
    output = git(place, *_DIFF, "--binary", "--full-index", before, after)
    listing = bytearray()
    for chunk in chunks(output):
        listing += chunk
        if b"\0\0" in listing[-len(chunk) - 1 :]:
            break
    del listing[listing.find(b"\0\0") + 2 :]
    out.write(listing or b"\0")
    output.seek(len(listing))
    room = MAX_PATCH_SIZE
    verdict = WHOLE
    for patch in _by_file(output):
        if len(patch) > room or b"\n+" + TOO_LARGE in patch or b"\n-" + TOO_LARGE in patch:
            verdict = TRUNCATED
        else:
            room -= out.write(patch)
    out.write(verdict)


def _by_file(lines: Iterable[bytes]) -> Iterator[bytearray]:
    """Each file's part of a patch. One that passes the limit is cut soon after it."""
    patch = bytearray()
    for line in lines:
        if line.startswith(b"diff --git "):
            yield patch
            patch = bytearray()
        if len(patch) <= MAX_PATCH_SIZE:
            patch += line
    yield patch


def _combine(place: Place, spans: list[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """Two trees of only the paths that the spans touched: as first seen, and as last left."""
    first: dict[bytes, tuple[bytes, bytes]] = {}
    last: dict[bytes, tuple[bytes, bytes]] = {}
    for span in spans:
        fields = iter(records(git(place, *_DIFF, *span)))
        for change in fields:
            old_mode, new_mode, old_blob, new_blob, _ = change[1:].split()
            path = next(fields)
            first.setdefault(path, (old_mode, old_blob))
            last[path] = new_mode, new_blob
    before, after = (
        build_tree(place, (put(path, *file) for path, file in side.items() if int(file[0])))
        for side in (first, last)
    )
    return before, after


def pack(place: Place, stdin: BinaryIO, out: BinaryIO, mark: bytes) -> None:
    """Print a tar of the files and folders that stdin names, as they were at `mark`."""
    os.umask(0o077)
    os.chdir(place.private)
    wanted: set[bytes] = marshal.load(stdin)
    edits = []
    for record in records(git(place, "ls-tree", "-r", "-t", "-z", mark)):
        description, _, path = record.partition(b"\t")
        if path in wanted:
            mode, _, blob = description.split()
            edits.append(put(path, mode, blob))
    out.writelines(chunks(git(place, "archive", build_tree(place, edits))))
