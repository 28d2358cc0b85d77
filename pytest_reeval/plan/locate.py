"""Finding the config files of a folder. Suites without evals run this too, so it imports little."""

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
