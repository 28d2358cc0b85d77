"""Writes the pages to a folder. It finds them by following their links, so no link is broken."""

from __future__ import annotations

import heapq
import shutil
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import shown
from pytest_reeval.studio import paths
from pytest_reeval.studio.site import content
from pytest_reeval.studio.source import PageSource

MARKER = "reeval-studio.txt"
_NOTE = (
    "Open index.html. `reeval studio build` wrote this folder, and replaces all that is in it.\n"
)


def build(source: PageSource, folder: Path) -> int:
    """Write every page, and return the number of files."""
    waiting, seen = [paths.runs()], {paths.runs()}
    try:
        _clear(folder)
        while waiting:
            # Go in order of path, so that a run's or an attempt's pages are built while it is
            # cached.
            path = heapq.heappop(waiting)
            found = content(source, path)
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(found.body)
            for link in found.links - seen:
                seen.add(link)
                heapq.heappush(waiting, link)
    except OSError as error:
        message = f"{shown(folder)} cannot be written: {error.strerror}. Pass another with --out."
        raise ReevalError(Code.CANNOT_WRITE, message) from None
    return len(seen)


def _clear(folder: Path) -> None:
    """Empty the folder, but only if an earlier build wrote it."""
    folder.mkdir(parents=True, exist_ok=True)
    if (old := list(folder.iterdir())) and folder / MARKER not in old:
        message = f"{shown(folder)} has other files in it. Pass a new or empty folder with --out."
        raise ReevalError(Code.CANNOT_WRITE, message)
    for path in old:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    (folder / MARKER).write_text(_NOTE)
