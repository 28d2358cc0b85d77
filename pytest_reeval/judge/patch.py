"""A diff as a model reads it: file by file, with a marker where no person would read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

from pytest_reeval.results.patch import split_patch
from pytest_reeval.sandbox.diff import GENERATED_FOLDER, Diff

MAX_LINE = 1000
"""A file with a longer changed line is taken to be minified or generated."""

MAX_IGNORED = 50
"""How many changed files that git ignores are named."""

_BULK_FOLDER = re.compile(
    r"(?:build|out)/"
    r"|.*?(?:^|/)(?:node_modules|bower_components|\.venv|venv|site-packages|__pycache__"
    r"|dist|\.next)/",
    re.DOTALL,
)
_LOCKFILE = re.compile(
    r"(?:^|/)(?:package-lock\.json|npm-shrinkwrap\.json|pnpm-lock\.yaml"
    r"|(?:yarn|bun|deno|uv|poetry|Pipfile|Cargo)\.lock)$"
)
_SOURCE_MAP = re.compile(r"\.(?:[cm]?[jt]s|css)\.map$")
_BINARY = re.compile(r"^(?:GIT binary patch|Binary files .* differ)$", re.MULTILINE)
_LONG_LINE = re.compile(rf"^[+-].{{{MAX_LINE + 1}}}", re.MULTILINE)


def show_files(diff: Diff, wanted: Callable[[str], bool]) -> list[str]:
    """A "status path" line for each wanted file, and one line for each bulk folder."""
    changes = [change for change in diff.files if wanted(change.path)]
    lines = [f"{change.status} {change.path}" for change in changes if not _bulk(change.path)]
    return lines + _bulk_markers(diff, wanted) + _ignored_markers(diff, wanted)


def show_patch(diff: Diff, wanted: Callable[[str], bool]) -> str:
    """The patch of the wanted files. Whatever is left out of it is named in a marker."""
    parts = [part for part in split_patch(diff.raw) if part.path]
    shown = [_or_marker(path, raw) for path, raw in parts if wanted(path) and not _bulk(path)]
    kept = {path for path, _ in parts}
    markers = [
        f"[{change.path}: {change.status}, but too large to show]"
        for change in diff.files
        if change.path not in kept and wanted(change.path) and not _bulk(change.path)
    ]
    markers += _bulk_markers(diff, wanted) + _ignored_markers(diff, wanted)
    return "".join(shown + [f"{marker}\n" for marker in markers])


def _ignored_markers(diff: Diff, wanted: Callable[[str], bool]) -> list[str]:
    """Only their names, since such files often hold secrets."""
    lines = [
        f"[{change.path}: {change.status}, but ignored by git and not shown]"
        for change in diff.ignored
        if not GENERATED_FOLDER.match(change.path) and wanted(change.path)
    ]
    more = len(lines) - MAX_IGNORED
    return lines[:MAX_IGNORED] + [f"[{more:,} more files that git ignores]"] * (more > 0)


def _bulk(path: str) -> str | None:
    """The folder of dependencies or build output that a path is in."""
    folder = _BULK_FOLDER.match(path)
    return folder[0] if folder else None


def _bulk_markers(diff: Diff, wanted: Callable[[str], bool]) -> list[str]:
    counts = Counter(_bulk(change.path) for change in diff.files if wanted(change.path))
    return [
        f"[{folder}: dependencies or build output, not shown. Files changed: {count}]"
        for folder, count in counts.items()
        if folder
    ]


def _or_marker(path: str, raw: bytes) -> str:
    part = raw.decode(errors="replace")
    if _LOCKFILE.search(path):
        kind = "a lockfile"
    elif _SOURCE_MAP.search(path):
        kind = "a source map"
    elif _BINARY.search(part):
        kind = "a binary file"
    elif _LONG_LINE.search(part):
        kind = f"a file with a changed line over {MAX_LINE:,} characters"
    else:
        return part
    return f"[{path}: {kind}, not shown]\n"
