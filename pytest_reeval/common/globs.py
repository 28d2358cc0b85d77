"""Matching paths. Everywhere in the package, a glob means what it does in a `.gitignore`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from pytest_reeval.common.errors import Code, ReevalError


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that says whether a relative path matches the patterns.

    Dotfiles match, and so does everything under a folder that matches.
    """
    from pathspec import PathSpec

    lines = [f"/{line[2:]}" if line.startswith("./") else line for line in patterns]
    try:
        return PathSpec.from_lines("gitignore", lines).match_file
    except ValueError as error:
        raise ReevalError(Code.MISUSE, f"cannot read a glob: {error}") from None


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
