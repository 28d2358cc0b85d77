"""Hashes of content, and the host's cache of files that are named by those hashes."""

from __future__ import annotations

import dataclasses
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
from pytest_reeval.provision.content.tree import TreeEntry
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


def cached(host: Host, name: str, write: Callable[[Path], object]) -> Path:
    """Return the cache's file or folder `name`, first calling `write` if it is missing.

    Other processes see either all of it or none.
    """
    folder = host.cache / "contents"
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _remove_unused(folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write(Path(scratch, name))
            try:
                Path(scratch, name).rename(path)
            except OSError:
                if not path.exists():
                    raise
    os.utime(path)
    return path


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _MAX_UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
