"""Finding a project's files. Suites without evals run this too, so it imports little."""

from __future__ import annotations

import re
from pathlib import Path

_TABLE = re.compile(rb"^\s*\[*\s*tool\s*\.\s*reeval\b", re.MULTILINE)


def config_files(folder: Path) -> list[Path]:
    found = [path for name in ("reeval.yaml", "reeval.yml") if (path := folder / name).is_file()]
    pyproject = folder / "pyproject.toml"
    if pyproject.is_file() and _TABLE.search(pyproject.read_bytes().removeprefix(b"\xef\xbb\xbf")):
        found.append(pyproject)
    return found


def is_below(path: Path, root: Path) -> bool:
    """Also where a link leads to one of the two, as /tmp leads to /private/tmp on macOS."""
    return path.is_relative_to(root) or path.resolve().is_relative_to(root.resolve())
