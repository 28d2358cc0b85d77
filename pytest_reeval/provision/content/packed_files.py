"""Packs files once, for any number of sandboxes."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.archives import cached_archives
from pytest_reeval.provision.content.tree import Tree, TreeEntry, inside

if TYPE_CHECKING:
    from pytest_reeval.sandbox.sandbox import Follow, Sandbox

# Within these limits, one write is quicker than an archive.
_LOOSE_FILES = 200
_LOOSE_BYTES = 2**20

# Past either of these, a snapshot is quicker than unpacking. An archive has some 128 small files.
_BIG_BYTES = 4 * 2**20
_BIG_ARCHIVES = 32


class PackedFiles(TypedDict):
    """Packed files as JSON, so that `host.once` can share them."""

    archives: list[list[str]]
    """Pairs of an archive on the host, and the folder to unpack it in."""

    loose: dict[str, str]
    """Small files by path. Each character stands for one byte."""


def pack(tree: Tree, host: Host) -> PackedFiles:
    """Pack a tree, so that later edits on the host do not reach a sandbox. This blocks."""
    if (
        len(tree) <= _LOOSE_FILES
        and all(item.mode == "file" for item in tree.values())
        and sum(item.size for item in tree.values()) <= _LOOSE_BYTES
    ):
        return {"archives": [], "loose": {p: i.read().decode("latin-1") for p, i in tree.items()}}
    workspace = {path: item for path, item in tree.items() if not path.startswith("~/")}
    archives = [
        [archive, folder]
        for folder, files in ((".", workspace), ("~", inside("~", tree)))
        for archive in cached_archives(sorted(files.items(), key=_order), host)
    ]
    return {"archives": archives, "loose": {}}


def is_big(packed_files: PackedFiles) -> bool:
    sizes = [Path(archive).stat().st_size for archive, _ in packed_files["archives"]]
    return len(sizes) > _BIG_ARCHIVES or sum(sizes) > _BIG_BYTES


def _order(file: tuple[str, TreeEntry]) -> tuple[bool, str]:
    # Symlinks come first, since a file's path may lead through one.
    return file[1].mode != "symlink", file[0]


async def send_files(
    packed_files: PackedFiles,
    sandbox: Sandbox,
    extra: Mapping[str, bytes] = {},
    follow: Follow = "none",
) -> None:
    for folder, pairs in groupby(packed_files["archives"], key=lambda pair: pair[1]):
        await sandbox.unpack_flat([Path(archive) for archive, _ in pairs], folder, follow)
    loose = {path: text.encode("latin-1") for path, text in packed_files["loose"].items()}
    if loose or extra:
        await sandbox.write({**loose, **extra}, follow)
