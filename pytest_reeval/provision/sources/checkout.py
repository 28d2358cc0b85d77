"""Gathers the files that a full checkout of a git source would have, with its submodules."""

from __future__ import annotations

import asyncio
import posixpath
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.globs import matcher, parents
from pytest_reeval.common.host import Host
from pytest_reeval.common.text import comma_separated, one_line
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.content.tree import Tree, TreeEntry
from pytest_reeval.provision.sources.attributes import checked_out
from pytest_reeval.provision.sources.git import (
    Commit,
    Submodule,
    find_commit,
    find_submodule,
    submodules_of,
)
from pytest_reeval.provision.sources.repository import GitEntries, failed
from pytest_reeval.spec.sources import Git, GitSource

FETCHES_AT_ONCE = 8


@dataclass(frozen=True)
class CheckedOutCommit:
    """What one repository contributes. Paths are relative to the folder that was asked for."""

    commit: Commit

    root: str
    """The path of the repository's top from that of the outermost one, ending with a slash."""

    blobs: GitEntries
    """The files that are as they were committed."""

    others: Tree
    """The files that attributes changed, and the empty folders of submodules."""

    departures: dict[str, object]
    """Why the result differs from the commit's tree, by path."""


@dataclass(frozen=True)
class Checkout:
    commits: list[CheckedOutCommit]

    folder: str
    """The folder that was asked for, ending with a slash, or nothing for the top."""

    id: str
    """A hash of the files. It is git's id of the tree if they are exactly that tree's blobs."""

    @property
    def paths(self) -> list[str]:
        return [path for each in self.commits for path in (*each.blobs, *each.others)]

    def read(self, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, TreeEntry]]:
        """Yield files. This blocks."""
        for each in self.commits:
            blobs = {path: entry for path, entry in each.blobs.items() if is_wanted(path)}
            yield from each.commit.repository.read(blobs)
            yield from ((path, item) for path, item in each.others.items() if is_wanted(path))


@asynccontextmanager
async def check_out(
    source: GitSource, host: Host, exclude: Sequence[str] = ()
) -> AsyncIterator[Checkout]:
    """Fetch all that `source` needs. The caller adds the source's name to any error."""
    commit, prefix = await find_commit(source, host)
    folder = f"{posixpath.normpath(prefix + source.path)}/".removeprefix("./")
    with tempfile.TemporaryDirectory(prefix="reeval-checkout-") as scratch:
        commits = await _Walk(source, folder, exclude, Path(scratch)).visit(commit, "")
        inner = [each for each in commits if folder.startswith(each.root)][-1]
        path = folder.removeprefix(inner.root).rstrip("/")
        tree = await inner.commit.repository.resolve(f"{inner.commit.sha}:{path}")
        assert tree
        departures = {path: why for each in commits for path, why in each.departures.items()}
        yield Checkout(commits, folder, digest(tree, departures) if departures else tree)


class _Walk:
    def __init__(self, source: GitSource, folder: str, exclude: Sequence[str], scratch: Path):
        self._source = source
        self._folder = folder
        self._is_excluded = matcher(exclude) if exclude else lambda path: False
        self._scratch = scratch
        self._slots = asyncio.Semaphore(FETCHES_AT_ONCE)

    async def visit(self, commit: Commit, root: str) -> list[CheckedOutCommit]:
        """Return a commit's files, and then those of its submodules."""
        entries = await commit.repository.list_tree(commit.sha)
        folder = self._folder

        def shown(path: str) -> str:
            return (root + path)[len(folder) :]

        inside = {p: entry for p, entry in entries.items() if (root + p).startswith(folder)}
        # The folder that was asked for may itself lie in a submodule.
        around = [
            path
            for path in parents(folder.removeprefix(root) if folder.startswith(root) else "")
            if path in entries and entries[path].mode == "folder"
        ]
        if not inside and not around and len(folder) > len(root):
            raise failed(_no_such_folder(commit, entries, folder.removeprefix(root).rstrip("/")))
        departures: dict[str, object] = {}
        wanted, linked = {}, around
        for path, entry in inside.items():
            if self._is_excluded(shown(path) + "/" * (entry.mode == "folder")):
                departures[shown(path)] = "excluded"
            elif entry.mode == "folder":
                linked.append(path)
            else:
                wanted[path] = entry
        async with self._slots:
            with self._advising():
                changed, attributes = await checked_out(commit, entries, wanted, self._scratch)
        others = {shown(path): item for path, item in changed.items()}
        departures |= {shown(path): given for path, given in attributes.items()}

        declared = await submodules_of(commit, entries) if linked else {}
        visits = (self._enter(commit, root, p, entries[p].id, declared.get(p)) for p in linked)
        nested: list[CheckedOutCommit] = []
        results = await asyncio.gather(*visits, return_exceptions=True)
        for path, result in zip(linked, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            nested += result
            if path in inside:
                others[shown(path)] = TreeEntry(b"", "folder")
                departures |= {shown(path): "submodule"} if result else {}
        blobs = {shown(path): entry for path, entry in wanted.items() if path not in changed}
        return [CheckedOutCommit(commit, root, blobs, others, departures), *nested]

    async def _enter(
        self, parent: Commit, root: str, path: str, sha: str, declared: Submodule | None
    ) -> list[CheckedOutCommit]:
        """Return a submodule's files, or nothing if a full checkout leaves it empty."""
        place = f"{root}{path}/"
        is_asked_for, name = self._folder.startswith(place), one_line(place[:-1], 200)
        if declared and declared.is_skipped and not is_asked_for:
            return []
        async with self._slots:
            with self._advising(f"the submodule {name}, at "):
                commit = await find_submodule(parent, path, sha, declared)
        if commit:
            return await self.visit(commit, place)
        problem = f"{name} is a submodule with no URL in .gitmodules"
        if is_asked_for:
            raise failed(f"{problem}. Name its own repository.")
        parent.repository.host.say(f"warning: {problem}, so it is empty, as in any clone.")
        return []

    @contextmanager
    def _advising(self, subject: str = "") -> Iterator[None]:
        """Add to an error how to do without what could not be fetched."""
        try:
            yield
        except ReevalError as error:
            option = "list it in exclude=" if isinstance(self._source, Git) else "narrow path="
            message = f"{subject}{error.message} To do without it, {option}."
            raise ReevalError(error.code, message) from None


def _no_such_folder(commit: Commit, entries: GitEntries, folder: str) -> str:
    if folder in entries:
        return f'"{folder}" is a file, not a directory'
    folders = {parent for path in entries for parent in parents(path)}
    folders |= {path for path, entry in entries.items() if entry.mode == "folder"}
    parent = next((parent for parent in parents(folder) if parent in folders), "")
    beside = sorted(each for each in folders if posixpath.dirname(each) == parent)
    has = comma_separated(f"{posixpath.basename(each)}/" for each in beside)
    return f'commit {commit.sha[:7]} has no directory "{folder}"; {parent or "its root"} has: {has}'
