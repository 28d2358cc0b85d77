"""What the pages are made from, and what a page function gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.history.archive import Archive


@dataclass(frozen=True)
class View:
    template: str
    values: Mapping[str, object]


class PageSource:
    """The runs as they were when it was first used. Make one for each request or build."""

    def __init__(self, root: Path, history: Path, *, is_served: bool) -> None:
        self.warnings: list[str] = []
        self.archive = Archive(root, history, lambda _, message: self.warnings.append(message))
        self.open = lru_cache(maxsize=16)(self.archive.open)

        self.is_served = is_served
        """Otherwise the pages are files that others may get, and so have no debug data."""

        self.since = ""
        """The id of the oldest run that has pages."""


def not_found(what: str) -> ReevalError:
    return ReevalError(Code.NO_SUCH_RUN, f"there is no such {what}.")
