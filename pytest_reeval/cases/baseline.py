"""A skill's previous version, from git."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.history.git import git, path_of
from pytest_reeval.provision.skills import FRONT_MATTER, MANIFEST, declared_name
from pytest_reeval.provision.tree import Item
from pytest_reeval.spec.errors import ReevalError

MAX_COMMITS = 50

_VERSION = re.compile(r"""^version:[ \t]*["']?([^"'#\s]+)""", re.MULTILINE)


class NoBaseline(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class Previous:
    repository: Path
    commit: str
    path: str
    name: str


def name_of(manifest: bytes, folder: str) -> str:
    return declared_name({MANIFEST: Item(manifest)}) or folder


def previous_version(folder: Path) -> Previous:
    """The newest commit whose SKILL.md has another `version` or, if it has none, another text."""
    try:
        return _search(folder)
    except ReevalError as error:
        is_outside = "not a git repository" in error.message
        raise NoBaseline("it is in no git repository." if is_outside else error.message) from None


def _search(folder: Path) -> Previous:
    top = path_of(folder, "--show-toplevel")
    if not git(folder, "rev-list", "--ignore-missing", "-1", "HEAD", "--", MANIFEST):
        raise NoBaseline(f"{MANIFEST} has never been committed. Commit it.")
    # Only an exact move is followed: skills that merely start alike are not one another's past.
    options = ("--follow", "-M100%", "--diff-filter=d", "--name-only", "--no-show-signature")
    log = git(
        folder,
        "log",
        *options,
        "--no-relative",
        "-z",
        "--format=%H",
        f"-{MAX_COMMITS}",
        "--",
        MANIFEST,
    )
    now = _text((folder / MANIFEST).read_bytes())
    for commit, path in re.findall(r"([0-9a-f]{40,})\0\n([^\0]+)\0", os.fsdecode(log)):
        manifest = git(top, "cat-file", "blob", f"{commit}:{path}")
        then = _text(manifest)
        if (_version(then) != _version(now)) if _version(now) else (then != now):
            home = posixpath.dirname(path) or "."
            return Previous(top, commit, home, name_of(manifest, (top / home).name))
    if git(top, "rev-parse", "--is-shallow-repository").strip() == b"true":
        raise NoBaseline("the clone is shallow, and has no earlier version. Fetch its history.")
    fix = " Raise its version along with the change." if _version(now) else ""
    raise NoBaseline(f"{MANIFEST} has no earlier version in its last {MAX_COMMITS} commits.{fix}")


def _text(manifest: bytes) -> str:
    return manifest.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _version(text: str) -> str | None:
    front = FRONT_MATTER.match(text)
    return found[1] if front and (found := _VERSION.search(front[1])) else None
