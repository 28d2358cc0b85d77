"""Functions that read marks back: as a patch, or as a tar."""

from __future__ import annotations

import marshal
import os
import stat

from .constants import TOO_LARGE, TRUNCATED, WHOLE
from .files import chunks, open_regular
from .marks import copy_of
from .paths import SandboxPaths, contents
from .store import build_tree, git, put, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

MAX_PATCH_SIZE = 16 << 20
MAX_WHOLE_PATCH_SIZE = 128 << 20

_DIFF = ("diff-tree", "-r", "-z", "--raw", "--no-renames")
_AS_TEXT = ("-c", "core.bigFileThreshold=512m")
"""Otherwise git spares the sandbox's memory, and encodes a large text file as a binary one."""


def diff(
    place: SandboxPaths,
    stdin: BinaryIO,
    out: BinaryIO,
    spans: list[tuple[bytes, bytes]],
    whole: bool,
) -> None:
    """Print git's raw list of changes, a NUL, the patch, and then WHOLE or TRUNCATED."""
    os.umask(0o077)
    os.chdir(place.private)
    is_one_stretch = all(spans[n][1] == spans[n + 1][0] for n in range(len(spans) - 1))
    before, after = (spans[0][0], spans[-1][1]) if is_one_stretch else _combine(place, spans)
    output = git(place, *_AS_TEXT * whole, *_DIFF, "--binary", "--full-index", before, after)
    listing = bytearray()
    for chunk in chunks(output):
        listing += chunk
        if b"\0\0" in listing[-len(chunk) - 1 :]:
            break
    del listing[listing.find(b"\0\0") + 2 :]
    out.write(listing or b"\0")
    output.seek(len(listing))
    parts = list(_by_file(output))
    room = MAX_WHOLE_PATCH_SIZE if whole else MAX_PATCH_SIZE
    kept = []
    # The smallest first, so that one long log does not crowd out the work.
    for size, start, is_a_note in sorted(parts):
        if size <= room and not is_a_note:
            room -= size
            kept.append((start, size))
    for start, size in sorted(kept):
        output.seek(start)
        out.write(output.read(size))
    out.write(WHOLE if len(kept) == len(parts) else TRUNCATED)


def _by_file(patch: BinaryIO) -> Iterator[tuple[int, int, bool]]:
    """Of each file's part: its size, its start, and whether it has a note in place of the file."""
    start, size, is_a_note = patch.tell(), 0, False
    for line in patch:
        if size and line.startswith(b"diff --git "):
            yield size, start, is_a_note
            start, size, is_a_note = start + size, 0, False
        size += len(line)
        is_a_note = is_a_note or line.startswith(TOO_LARGE, 1)
    if size:
        yield size, start, is_a_note


def _combine(place: SandboxPaths, spans: list[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """Two trees of only the paths that the spans touched: as first seen, and as last left."""
    first: dict[bytes, tuple[bytes, bytes]] = {}
    last: dict[bytes, tuple[bytes, bytes]] = {}
    pairs = (b"%s %s\n" % (before, after) for before, after in spans)
    fields = iter(records(git(place, *_DIFF, "--stdin", stdin=pairs)))
    for change in fields:
        # Git repeats each pair of trees before its changes.
        old_mode, new_mode, old_blob, new_blob, _ = change.partition(b":")[2].split()
        path = next(fields)
        first.setdefault(path, (old_mode, old_blob))
        last[path] = new_mode, new_blob
    before, after = (
        build_tree(place, (put(path, *file) for path, file in side.items() if int(file[0])))
        for side in (first, last)
    )
    return before, after


def pack(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO, mark: bytes) -> None:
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


def pack_unmarked(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Print a tar of the files and links that stdin names, each in the version given with it.

    One of which no copy was kept comes as it is now.
    """
    import io
    import tarfile

    os.chdir(place.workspace)
    without_a_copy = []
    with tarfile.open(None, "w|", out) as tar:
        for path, version in sorted(marshal.load(stdin).items()):
            if not (copy := contents(copy_of(place, path, version))):
                without_a_copy.append(path)
                continue
            member, (mode, data) = tarfile.TarInfo(os.fsdecode(path)), marshal.loads(copy)
            if stat.S_ISLNK(mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(data)
            else:
                member.size, member.mode = len(data), mode
            tar.addfile(member, io.BytesIO(data))
        place.act_as_agent()
        for path in without_a_copy:
            member = tarfile.TarInfo(os.fsdecode(path))
            if os.path.islink(path):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(os.readlink(path))
                tar.addfile(member)
            elif file := open_regular(path):
                with file:
                    found = os.fstat(file.fileno())
                    member.size, member.mode = found.st_size, found.st_mode
                    tar.addfile(member, file)
