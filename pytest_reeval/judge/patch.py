"""Prepares a diff for a model, replacing the files that nobody would read with markers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

from pytest_reeval.results.patch import split_patch
from pytest_reeval.sandbox.diff import GENERATED_FOLDER, Diff

MAX_LINE_CHARACTERS = 1000
"""A file with a longer changed line is taken to be minified or generated."""

MAX_IGNORED_FILES = 50
"""At most this many of the changed files that git ignores are named."""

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
_LONG_LINE = re.compile(rf"^[+-].{{{MAX_LINE_CHARACTERS + 1}}}", re.MULTILINE)


def show_files(diff: Diff, wanted: Callable[[str], bool]) -> list[str]:
    """Return a "status path" line for each wanted file, and one line for each bulk folder."""
    changes = [change for change in diff.files if wanted(change.path)]
    lines = [
        f"{change.status} {change.path}" for change in changes if not _bulk_folder(change.path)
    ]
    return lines + _bulk_markers(diff, wanted) + _ignored_markers(diff, wanted)


def show_patch(diff: Diff, wanted: Callable[[str], bool]) -> str:
    """Return the patch of the wanted files, with a marker for each one that is left out."""
    parts = [part for part in split_patch(diff.raw) if part.path]
    shown = [
        _or_marker(path, raw) for path, raw in parts if wanted(path) and not _bulk_folder(path)
    ]
    kept = {path for path, _ in parts}
    markers = [
        f"[{change.path}: {change.status}, but too large to show]"
        for change in diff.files
        if change.path not in kept and wanted(change.path) and not _bulk_folder(change.path)
    ]
    markers += _bulk_markers(diff, wanted) + _ignored_markers(diff, wanted)
    return "".join(shown + [f"{marker}\n" for marker in markers])


def _ignored_markers(diff: Diff, wanted: Callable[[str], bool]) -> list[str]:
    """Name the changed files that git ignores. They often hold secrets, so no content is shown."""
    lines = [
        f"[{change.path}: {change.status}, but ignored by git and not shown]"
        for change in diff.ignored
        if not GENERATED_FOLDER.match(change.path) and wanted(change.path)
    ]
    if (more := len(lines) - MAX_IGNORED_FILES) > 0:
        lines[MAX_IGNORED_FILES:] = [f"[{more:,} more files that git ignores]"]
    return lines


def _bulk_folder(path: str) -> str | None:
    """Return the folder of dependencies or build output that a path is in, if any."""
    folder = _BULK_FOLDER.match(path)
    return folder[0] if folder else None


def _bulk_markers(diff: Diff, wanted: Callable[[str], bool]) -> list[str]:
    counts = Counter(_bulk_folder(change.path) for change in diff.files if wanted(change.path))
    return [
        f"[{folder}: dependencies or build output, not shown. Files changed: {count}]"
        for folder, count in counts.items()
        if folder
    ]


def _or_marker(path: str, raw: bytes) -> str:
    """Return a file's part of the patch, or a marker if the file is generated or binary."""
    part = raw.decode(errors="replace")
    if _LOCKFILE.search(path):
        kind = "a lockfile"
    elif _SOURCE_MAP.search(path):
        kind = "a source map"
    elif _BINARY.search(part):
        kind = "a binary file"
    elif _LONG_LINE.search(part):
        kind = f"a file with a changed line over {MAX_LINE_CHARACTERS:,} characters"
    else:
        return part
    return f"[{path}: {kind}, not shown]\n"
