"""The files that a run's evals name in their code, as they were when it was planned."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_reeval.provision.hidden import HiddenFiles, Source
from pytest_reeval.provision.tree import Item
from pytest_reeval.spec.errors import Code, ReevalError


@dataclass
class NamedFiles:
    hidden: HiddenFiles = field(default_factory=HiddenFiles)

    sealed: dict[str, list[Source]] = field(default_factory=dict)
    """By an eval's id, what it may give to `c.seal`."""

    opened: dict[str, list[Path]] = field(default_factory=dict)
    """By an eval's id, what it reads itself in each attempt. No copy can stand in for those."""

    _digests: dict[Path, str] = field(default_factory=dict)

    def digest(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = _digest(path)
        return self._digests[path]

    def check_unchanged(self, eval_id: str) -> None:
        for path in self.opened.get(eval_id, ()):
            if _digest(path) != self._digests[path]:
                raise ReevalError(
                    Code.INPUT_CHANGED,
                    f"{path}, which the eval reads, was changed during the run. Undo that and "
                    "resume. A file that is read into a module's constant may change at any time.",
                )


def _digest(path: Path) -> str:
    with suppress(OSError):
        return Item(path).digest()
    return ""
