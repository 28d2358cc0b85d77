"""Carrying the agent's work, and nothing else of it, to a sandbox where it has never been."""

from __future__ import annotations

import asyncio
import io
import os
import posixpath
from collections.abc import Callable, Sequence
from typing import Annotated

from pytest_reeval.provision.files import expand, refuse_clashes
from pytest_reeval.provision.parcel import deliver, pack
from pytest_reeval.provision.problems import about
from pytest_reeval.provision.site import Site
from pytest_reeval.provision.tree import (
    Item,
    Tree,
    link_target,
    parents,
    read_archive,
    write_archive,
)
from pytest_reeval.spec.declared import Declared
from pytest_reeval.spec.errors import Code
from pytest_reeval.spec.files import Files
from pytest_reeval.spec.globs import matcher
from pytest_reeval.spec.validators import NOT_EMPTY, Globs

_DELETE = """
import os, sys
for path in sys.stdin.buffer.read().split(b"\\0"):
    try:
        os.unlink(path)
        os.removedirs(os.path.dirname(path))
    except OSError:
        pass
"""


class Sealing(Declared):
    keep: Annotated[Globs, NOT_EMPTY]
    files: Files


async def seal(site: Site, spans: Sequence[tuple[str, str]], arguments: Sealing) -> Site:
    """A fresh site with the changes of `spans` that match `keep`, and then the hidden `files`."""
    with about("c.seal()", Code.MISUSE):
        hidden = await asyncio.to_thread(expand, arguments.files)
        refuse_clashes(hidden)
        parcel = await asyncio.to_thread(pack, hidden, site.host)

    is_kept = matcher(arguments.keep)
    changes = [change for change in (await site.sandbox.diff(spans)).files if is_kept(change.path)]
    deleted = [change.path for change in changes if change.status == "deleted"]
    written = [change.path for change in changes if change.status != "deleted"]
    work = await site.sandbox.pack(spans[-1][1], written) if written else None

    sealed = await site.another()
    try:
        if deleted:
            paths = b"\0".join(map(os.fsencode, deleted))
            await sealed.sandbox.exec(["python3", "-ISc", _DELETE], stdin=paths)
        if work:
            await sealed.sandbox.unpack(await asyncio.to_thread(_vetted, work, is_kept, hidden))
        await deliver(parcel, sealed.sandbox)
    except BaseException:
        await sealed.close()
        raise
    return sealed


def _vetted(work: bytes, is_kept: Callable[[str], bool], hidden: Tree) -> bytes:
    """The archive, with only those symlinks that lead to the agent's own work."""
    off_limits = {".", *hidden, *(parent for path in hidden for parent in parents(path))}

    def is_harmless(path: str, item: Item) -> bool:
        if item.mode != "symlink":
            return True
        # With a .. after another symlink, it would not lead where it seems to.
        written = os.fsdecode(item.read()).removeprefix("./").rstrip("/")
        target = link_target(path, item) if written == posixpath.normpath(written) else None
        if target is None or target in off_limits:
            return False
        return is_kept(target) or is_kept(f"{target}/")

    files = read_archive(io.BytesIO(work), "the agent's work").items()
    vetted = io.BytesIO()
    write_archive(((p, item) for p, item in files if is_kept(p) and is_harmless(p, item)), vetted)
    return vetted.getvalue()
