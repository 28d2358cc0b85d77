"""What a worker needs from the controller's disk, which it may ask for while it collects."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_reeval.history.stored import StoredRun
from pytest_reeval.plan.previous_run import PreviousRun
from pytest_reeval.plan.project import read_variables
from pytest_reeval.results.record import Run
from pytest_reeval.run.once import Result, failure, unwrap

STEERING = ("CI", "REEVAL_PROFILE")
"""The variables that choose what is run. No other one leaves the controller."""

_key: pytest.StashKey[ControllerQueries] = pytest.StashKey()


class ControllerQueries:
    """The controller's end. Each worker's questions come on a thread of their own."""

    def __init__(self, config: pytest.Config) -> None:
        self._option = config.option
        self._earlier: dict[str, PreviousRun] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, config: pytest.Config) -> ControllerQueries:
        return config.stash.setdefault(_key, cls(config))

    def answer(self, question: str, *arguments: str) -> Result:
        try:
            return {"value": getattr(self, question)(*arguments)}
        except Exception as error:
            return failure(error)

    def steering(self, root: str) -> dict[str, str]:
        variables = read_variables(Path(root))
        return {name: variables.get(name, "") for name in STEERING}

    def earlier(self, root: str, history: str) -> tuple[str, str, bool]:
        # Found once: to a worker that replaces a lost one, a resumed run would seem to be live.
        with self._lock:
            if root not in self._earlier:
                resume, regrade = self._option.reeval_resume, self._option.reeval_regrade
                self._earlier[root] = PreviousRun.find(Path(root), history, resume, regrade)
        found = self._earlier[root]
        return found.stored.run.model_dump_json(), found.stored.state, found.resumes

    def read(self, root: str, name: str) -> bytes | None:
        return self._earlier[root].stored.read(name)

    def files(self, root: str, below: str) -> list[str]:
        return self._earlier[root].stored.files(below)


class QueryClient:
    """A worker's end. A `root` is where the controller has the project."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._lock = threading.Lock()

    def steering(self, root: str) -> dict[str, str]:
        return dict(self._ask("steering", root))

    def earlier(self, root: str, history: str) -> PreviousRun:
        record, state, resumes = self._ask("earlier", root, history)
        run = Run.model_validate_json(record)
        lent = _LentRun(run, Path(run.run_id), state, lambda what, of: self._ask(what, root, of))
        return PreviousRun(lent, resumes)

    def _ask(self, *question: str) -> Any:
        with self._lock:
            self._channel.send(question)
            return unwrap(self._channel.receive())


@dataclass(frozen=True)
class _LentRun(StoredRun):
    ask: Callable[[str, str], Any]

    def read(self, name: str) -> bytes | None:
        content: bytes | None = self.ask("read", name)
        return content

    def files(self, below: str = ".") -> list[str]:
        return list(self.ask("files", below))
