"""Functions that read marks back, as a patch or as a tar."""

from __future__ import annotations

import marshal
import os
import stat

from ..constants import TOO_LARGE, TRUNCATED, WHOLE
from ..files import chunks, open_regular
from ..paths import SandboxPaths, contents
from .marks import copy_of
from .store import build_tree, git, put, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

MAX_PATCH_BYTES = 16 << 20
MAX_WHOLE_PATCH_BYTES = 128 << 20

_DIFF = ("diff-tree", "-r", "-z", "--raw", "--no-renames")
_AS_TEXT = ("-c", "core.bigFileThreshold=512m")
"""Without this, git saves memory by encoding a large text file as a binary one."""


def diff(
    sandbox: SandboxPaths,
    stdin: BinaryIO,
    out: BinaryIO,
    spans: list[tuple[bytes, bytes]],
    whole: bool,
) -> None:
    """Print git's raw list of changes, a NUL, the patch, and then WHOLE or TRUNCATED."""
    os.umask(0o077)
    os.chdir(sandbox.private)
    is_one_stretch = all(spans[n][1] == spans[n + 1][0] for n in range(len(spans) - 1))
    before, after = (spans[0][0], spans[-1][1]) if is_one_stretch else _combine(sandbox, spans)
    output = git(sandbox, *_AS_TEXT * whole, *_DIFF, "--binary", "--full-index", before, after)
    listing = bytearray()
    for chunk in chunks(output):
        listing += chunk
        if b"\0\0" in listing[-len(chunk) - 1 :]:
            break
    del listing[listing.find(b"\0\0") + 2 :]
    out.write(listing or b"\0")
    output.seek(len(listing))
    parts = list(_by_file(output))
    room = MAX_WHOLE_PATCH_BYTES if whole else MAX_PATCH_BYTES
    kept = []
    # The smallest parts are kept first, so that one long log does not crowd out the work.
    for size, start, is_too_large in sorted(parts):
        if size <= room and not is_too_large:
            room -= size
            kept.append((start, size))
    for start, size in sorted(kept):
        output.seek(start)
        out.write(output.read(size))
    out.write(WHOLE if len(kept) == len(parts) else TRUNCATED)


def _by_file(patch: BinaryIO) -> Iterator[tuple[int, int, bool]]:
    """Yield the size and start of each file's part, and whether the file was too large to keep."""
    start, size, is_too_large = patch.tell(), 0, False
    for line in patch:
        if size and line.startswith(b"diff --git "):
            yield size, start, is_too_large
            start, size, is_too_large = start + size, 0, False
        size += len(line)
        is_too_large = is_too_large or line.startswith(TOO_LARGE, 1)
    if size:
        yield size, start, is_too_large


def _combine(sandbox: SandboxPaths, spans: list[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """Return two trees of the paths that the spans changed: as first seen, and as last left."""
    first: dict[bytes, tuple[bytes, bytes]] = {}
    last: dict[bytes, tuple[bytes, bytes]] = {}
    pairs = (b"%s %s\n" % (before, after) for before, after in spans)
    fields = iter(records(git(sandbox, *_DIFF, "--stdin", stdin=pairs)))
    for change in fields:
        # Git repeats each pair of trees before its changes.
        old_mode, new_mode, old_blob, new_blob, _ = change.partition(b":")[2].split()
        path = next(fields)
        first.setdefault(path, (old_mode, old_blob))
        last[path] = new_mode, new_blob
    before, after = (
        build_tree(sandbox, (put(path, *file) for path, file in side.items() if int(file[0])))
        for side in (first, last)
    )
    return before, after


def pack(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO, mark: bytes) -> None:
    """Print a tar of the files and folders that stdin names, as they were at `mark`."""
    os.umask(0o077)
    os.chdir(sandbox.private)
    wanted: set[bytes] = marshal.load(stdin)
    edits = []
    for record in records(git(sandbox, "ls-tree", "-r", "-t", "-z", mark)):
        description, _, path = record.partition(b"\t")
        if path in wanted:
            mode, _, blob = description.split()
            edits.append(put(path, mode, blob))
    out.writelines(chunks(git(sandbox, "archive", build_tree(sandbox, edits))))


def pack_unmarked(sandbox: SandboxPaths, stdin: BinaryIO, out: BinaryIO) -> None:
    """Print a tar of the files and links that stdin names, each in the version given with it.

    A file of which no copy was kept is packed as it is now.
    """
    import io
    import tarfile

    os.chdir(sandbox.workspace)
    without_a_copy = []
    with tarfile.open(None, "w|", out) as tar:
        for path, version in sorted(marshal.load(stdin).items()):
            if not (copy := contents(copy_of(sandbox, path, version))):
                without_a_copy.append(path)
                continue
            member, (mode, data) = tarfile.TarInfo(os.fsdecode(path)), marshal.loads(copy)
            if stat.S_ISLNK(mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(data)
            else:
                member.size, member.mode = len(data), mode
            tar.addfile(member, io.BytesIO(data))
        sandbox.act_as_agent()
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
