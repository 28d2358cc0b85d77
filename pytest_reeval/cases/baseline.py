"""Finding a skill's previous version in git, as the baseline to compare it with."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.history.git import git, path_of
from pytest_reeval.provision.content.skills import MANIFEST, front_matter, name_of

MAX_COMMITS = 50

_VERSION = re.compile(r"""^version:[ \t]*["']?([^"'#\s]+)""", re.MULTILINE)


class NoBaseline(Exception):
    """A skill has no baseline. The message gives the reason."""


@dataclass(frozen=True)
class PreviousVersion:
    """Where an earlier version of a skill is in git, and the name that it had there."""

    repository: Path
    commit: str
    path: str
    name: str


def previous_version(folder: Path) -> PreviousVersion:
    """Find the newest commit whose SKILL.md has another `version`, or without one another text."""
    try:
        return _search(folder)
    except ReevalError as error:
        is_outside = "not a git repository" in error.message
        raise NoBaseline("it is in no git repository." if is_outside else error.message) from None


def _search(folder: Path) -> PreviousVersion:
    top = path_of(folder, "--show-toplevel")
    if not git(folder, "rev-list", "--ignore-missing", "-1", "HEAD", "--", MANIFEST):
        raise NoBaseline(f"{MANIFEST} has never been committed. Commit it.")
    # Only an exact move is followed, since a skill that began as a near copy is another skill.
    follow = ("--follow", "-M100%", "--diff-filter=d", f"-{MAX_COMMITS}")
    layout = ("--format=%H", "--name-only", "--no-relative", "--no-show-signature", "-z")
    log = git(folder, "log", *follow, *layout, "--", MANIFEST)
    now = (folder / MANIFEST).read_bytes()
    identity = _version if _version(now) else _text
    for commit, path in re.findall(r"([0-9a-f]{40,})\0\n([^\0]+)\0", os.fsdecode(log)):
        manifest = git(top, "cat-file", "blob", f"{commit}:{path}")
        if identity(manifest) != identity(now):
            old_folder = posixpath.dirname(path) or "."
            return PreviousVersion(
                top, commit, old_folder, name_of(manifest, (top / old_folder).name)
            )
    if git(top, "rev-parse", "--is-shallow-repository").strip() == b"true":
        raise NoBaseline("the clone is shallow, and has no earlier version. Fetch its history.")
    fix = " Raise its version along with the change." if _version(now) else ""
    raise NoBaseline(f"{MANIFEST} has no earlier version in its last {MAX_COMMITS} commits.{fix}")


def _text(manifest: bytes) -> str:
    return manifest.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _version(manifest: bytes) -> str | None:
    found = _VERSION.search(front_matter(manifest))
    return found[1] if found else None
