"""Reads declared files and folders from the host."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.evals import without_evals
from pytest_reeval.common.globs import matcher, parents
from pytest_reeval.provision.content.tree import (
    Tree,
    TreeEntry,
    read_folder,
    self_contained,
    under,
)
from pytest_reeval.spec.files import Content, Directory, File

PRIVATE = (".git", ".reeval/", ".DS_Store", ".env", ".env.*", "!.env.example", "!.env.sample")
GENERATED = ("node_modules/", ".venv/", "__pycache__/", ".*_cache/", ".tox/")


_matcher = functools.cache(matcher)


def read_local(folder: Path, ignored: tuple[str, ...] = (*PRIVATE, *GENERATED)) -> Tree:
    _require(folder, "folder", folder.is_dir())
    return read_folder(folder, _matcher(ignored))


def item_of(content: str | bytes | File) -> TreeEntry:
    if isinstance(content, File):
        _require(content.path, "file", content.path.is_file())
        return TreeEntry.of(content.path)
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")
    return TreeEntry(content)


def _require(path: Path, what: str, found: bool) -> None:
    if not found and path.exists():
        raise ReevalError(Code.BAD_PART, f"{path} is not a {what}")
    if not found:
        fix = "Paths are relative to the file that declares them."
        raise ReevalError(Code.BAD_PART, f"the {what} {path} does not exist. {fix}")


def expand(files: Mapping[str, Content], eval_files: Sequence[Path] = ()) -> Tree:
    """Return the tree that `files` declares. A file that is named overrides one from a folder."""
    from_folders: Tree = {}
    named: Tree = {}
    for path, content in files.items():
        if not isinstance(content, tuple):
            named[path] = item_of(content)
            continue
        for directory in content:
            from_folders |= under(f"{path}/{directory.into}", read_directory(directory, eval_files))
    return from_folders | named


def read_directory(directory: Directory, eval_files: Sequence[Path] = ()) -> Tree:
    what = f'directory("{directory.path}")'
    tree = read_local(directory.path, (*PRIVATE, *GENERATED) if directory.default_ignores else ())
    if known := list(_within(directory.path, eval_files)):
        tree = without_evals(tree, known)
    if directory.glob:
        wanted = matcher(directory.glob)
        tree = {path: item for path, item in tree.items() if wanted(path)}
    if not tree:
        matching = f" that matches {', '.join(directory.glob)}" if directory.glob else " to copy"
        raise ReevalError(Code.BAD_PART, f"{what} has no file{matching}")
    return self_contained(tree, what)


def _within(folder: Path, files: Sequence[Path]) -> Iterator[str]:
    """Yield the relative path of each of `files` that is in `folder`.

    Folders are compared by identity, since on macOS a declared name may differ in case.
    """
    for file in map(Path.resolve, files):
        for parent in file.parents:
            if parent.name.casefold() == folder.name.casefold() and parent.samefile(folder):
                yield file.relative_to(parent).as_posix()


def refuse_clashes(tree: Tree) -> None:
    for path in tree:
        if clash := next((parent for parent in parents(path) if parent in tree), None):
            message = f"{clash} cannot be both a file and the folder of {path}. Rename one."
            raise ReevalError(Code.BAD_PART, message)
