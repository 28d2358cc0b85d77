"""Hashes of content, and the host's cache of files that are named by those hashes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.tree import Tree, TreeEntry
from pytest_reeval.spec.environment import Setup

_MAX_UNUSED_SECONDS = 7 * 24 * 3600


def digest(*values: object) -> str:
    """Return a hash of declarations and trees, which is the same in every process."""
    return hashlib.sha256(json.dumps(values, default=_plain, sort_keys=True).encode()).hexdigest()


def _plain(value: object) -> object:
    match value:
        case TreeEntry():
            return value.digest()
        case Setup():
            # Records hold this hash, so an option that is not set must leave it as it is.
            return {name: given for name, given in vars(value).items() if given is not None}
        case BaseModel():
            return vars(value)
        case Mapping():
            return dict(value)
        case frozenset():
            return sorted(value)
        case _ if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return repr(value)


class ContentCache:
    """Gets any number of the cache's entries, and removes old ones when it first has to add one."""

    def __init__(self, host: Host) -> None:
        self._folder = host.cache / "contents"
        self._has_added = False

    def get(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the file or folder `name`, first calling `write` if it is missing.

        Other processes see either all of it or none.
        """
        path = self._folder / name
        if not path.exists():
            if not self._has_added:
                self._has_added = True
                self._folder.mkdir(parents=True, exist_ok=True)
                _remove_unused(self._folder)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                write(Path(scratch, name))
                try:
                    Path(scratch, name).rename(path)
                except OSError:
                    if not path.exists():
                        raise
        os.utime(path)
        return path


def cached(host: Host, name: str, write: Callable[[Path], object]) -> Path:
    return ContentCache(host).get(name, write)


def cached_folder(host: Host, tree: Tree) -> Path:
    """Return a folder of the cache that holds `tree`, and shares its files with other folders."""
    cache = ContentCache(host)

    def write_file(item: TreeEntry, path: Path) -> None:
        with item.open() as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        path.chmod(0o644 if item.mode == "file" else 0o755)

    def write(folder: Path) -> None:
        # Folders come first and symlinks last, so that nothing is written through one.
        for path in tree:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
        for path, item in sorted(tree.items(), key=lambda pair: pair[1].mode == "symlink"):
            if item.mode == "symlink":
                (folder / path).symlink_to(os.fsdecode(item.read()))
                continue
            # The path is in the name, since a tar would show two links in one folder as such.
            shared = cache.get(digest(path, item), functools.partial(write_file, item))
            try:
                os.link(shared, folder / path)
            except OSError:  # Some file systems have no hard links.
                write_file(item, folder / path)

    return cache.get(digest(tree), write)


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _MAX_UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
