"""Reading declared files from the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.globs import matcher
from pytest_reeval.provision.content.evals import without_evals
from pytest_reeval.provision.content.tree import (
    Tree,
    TreeEntry,
    parents,
    read_folder,
    self_contained,
    under,
)
from pytest_reeval.spec.files import Content, Directory, File

PRIVATE = (".git", ".reeval/", ".DS_Store", ".env", ".env.*", "!.env.example", "!.env.sample")
GENERATED = ("node_modules/", ".venv/", "__pycache__/", ".*_cache/", ".tox/")


@functools.cache
def _ignoring(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    return matcher(patterns)


def read_local(folder: Path, ignored: tuple[str, ...] = (*PRIVATE, *GENERATED)) -> Tree:
    _require(folder, "folder", folder.is_dir())
    return read_folder(folder, _ignoring(ignored))


def item_of(content: str | bytes | File) -> TreeEntry:
    if isinstance(content, File):
        _require(content.path, "file", content.path.is_file())
        return TreeEntry.of(content.path)
    return TreeEntry(
        content.encode(errors="surrogateescape") if isinstance(content, str) else content
    )


def _require(path: Path, what: str, found: bool) -> None:
    if not found and path.exists():
        raise ReevalError(Code.BAD_PART, f"{path} is not a {what}")
    if not found:
        fix = "Paths are relative to the file that declares them."
        raise ReevalError(Code.BAD_PART, f"the {what} {path} does not exist. {fix}")


def expand(files: Mapping[str, Content], eval_files: Sequence[Path] = ()) -> Tree:
    """The tree that `files` declares. A file that is named wins over one from a folder."""
    poured: Tree = {}
    named: Tree = {}
    for path, content in files.items():
        if not isinstance(content, tuple):
            named[path] = item_of(content)
            continue
        for directory in content:
            poured |= under(f"{path}/{directory.into}", read_directory(directory, eval_files))
    return poured | named


def read_directory(directory: Directory, eval_files: Sequence[Path] = ()) -> Tree:
    what = f'directory("{directory.path}")'
    tree = (
        read_local(directory.path) if directory.default_ignores else read_local(directory.path, ())
    )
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
    """By identity, since on macOS a folder may be declared in another case than it has."""
    for file in map(Path.resolve, files):
        for parent in file.parents:
            if parent.name.casefold() == folder.name.casefold() and parent.samefile(folder):
                yield file.relative_to(parent).as_posix()


def refuse_clashes(tree: Tree) -> None:
    for path in tree:
        if clash := next((parent for parent in parents(path) if parent in tree), None):
            message = f"{clash} cannot be both a file and the folder of {path}. Rename one."
            raise ReevalError(Code.BAD_PART, message)
