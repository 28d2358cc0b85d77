"""What every page function is given, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.history.archive import Archive


@dataclass(frozen=True)
class View:
    """A template's name, and the values to render it with."""

    template: str
    values: Mapping[str, object]


class PageSource:
    """The runs that pages are made from. It caches them, so make one for each request or build."""

    def __init__(self, root: Path, history: Path, *, is_served: bool) -> None:
        self.warnings: list[str] = []
        self.archive = Archive(root, history, lambda _, message: self.warnings.append(message))
        self.open = lru_cache(maxsize=16)(self.archive.open)

        self.is_served = is_served
        """False for a build, whose files may be shared and so leave out debug data."""

        self.since = ""
        """The id of the oldest run that has pages."""


def not_found(what: str) -> ReevalError:
    return ReevalError(Code.NO_SUCH_RUN, f"there is no such {what}.")
