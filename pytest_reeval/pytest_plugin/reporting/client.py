"""How a process that runs evals reaches the one that reports them, which may be itself."""

from __future__ import annotations

from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import pytest

    from pytest_reeval.attempt.io_loop import IoLoop
    from pytest_reeval.plan.previous_run import PreviousRun
    from pytest_reeval.pytest_plugin.collection.selection import Selection
    from pytest_reeval.run.client import CoordinatorClient
    from pytest_reeval.run.preflight import Findings

Problems = dict[str, str]
"""Why no eval can run: each message, with the name of its code."""


class ReporterClient(Protocol):
    is_apart: bool
    """Whether some of the run's workers are on other machines."""

    @property
    def io_loop(self) -> IoLoop: ...

    @property
    def client(self) -> CoordinatorClient: ...

    def variables(self, root: Path) -> dict[str, str]: ...

    def earlier(self, root: Path, history: str) -> PreviousRun:
        """The run that the flags say to resume or regrade."""

    def open(self, selection: Selection, problems: Problems) -> None: ...

    async def agree(self, preflight: Awaitable[Findings]) -> list[str]:
        """The notes of every preflight of the run, once all have passed."""

    def refuse(self, problems: Problems) -> None: ...
    def say(self, text: str) -> None: ...
    def show_step(self, id: str, text: str) -> None: ...
    def finish(self, record: bytes, files: dict[str, bytes], packed: Any) -> None: ...


def link_of(config: pytest.Config) -> ReporterClient:
    if hasattr(config, "workerinput"):
        from pytest_reeval.pytest_plugin.workers.worker import WorkerReporterClient

        return WorkerReporterClient.of(config)
    from pytest_reeval.pytest_plugin.reporting.reporter import ReporterPlugin

    return ReporterPlugin.of(config)
