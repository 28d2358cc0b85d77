"""Waiting for the preflight of every worker, when the workers are on different machines."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import cast

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.run.once import WorkResult, unwrap
from pytest_reeval.run.preflight import PreflightResult


class PreflightBarrier:
    """Lets no worker start an attempt before all have passed their own preflight."""

    def __init__(self, workers: Iterable[object]) -> None:
        self._missing = set(workers)
        self._notes: dict[str, None] = {}
        self._environments: dict[str, str] = {}
        self._problem: ReevalError | None = None
        self._is_done = asyncio.Event()

    @property
    def has_passed(self) -> bool:
        return self._is_done.is_set() and not self._problem

    def stop_waiting_for(self, worker: object) -> None:
        """Stop waiting for a worker."""
        self._missing.discard(worker)
        if self._problem or not self._missing:
            self._is_done.set()

    async def wait_for_all(self, worker: object, name: str, preflight: WorkResult) -> list[str]:
        """Wait for the others. Return the notes of all, or raise the first problem of any."""
        try:
            self.add_result(preflight)
        except ReevalError as error:
            self._problem = self._problem or ReevalError(error.code, f"on {name}: {error}")
        self.stop_waiting_for(worker)
        await self._is_done.wait()
        if self._problem:
            raise self._problem
        return list(self._notes)

    def add_result(self, preflight: WorkResult) -> None:
        """Add a result. Raise if it is a failure, or its environments differ from the others'."""
        findings = cast(PreflightResult, unwrap(preflight))
        self._notes |= dict.fromkeys(findings["notes"])
        for cell, digest in findings["environments"].items():
            if self._environments.setdefault(cell, digest) != digest:
                raise ReevalError(
                    Code.WORKER_DIFFERS,
                    f"the environment of {cell} is not the same as on another worker. "
                    "Pin what it fetches to a commit or a version.",
                )
