"""Waiting for the preflight of every worker, when the workers are on different machines."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import cast

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.run.once import Result, unwrap
from pytest_reeval.run.preflight import Findings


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

    def excuse(self, worker: object) -> None:
        """Stop waiting for a worker."""
        self._missing.discard(worker)
        if self._problem or not self._missing:
            self._is_done.set()

    async def answer(self, worker: object, name: str, preflight: Result) -> list[str]:
        """Wait for the others. Return the notes of all, or raise the first problem of any."""
        try:
            self.enter(preflight)
        except ReevalError as error:
            self._problem = self._problem or ReevalError(error.code, f"on {name}: {error}")
        self.excuse(worker)
        await self._is_done.wait()
        if self._problem:
            raise self._problem
        return list(self._notes)

    def enter(self, preflight: Result) -> None:
        """Add a result. Raise if it is a failure, or its environments differ from the others'."""
        findings = cast(Findings, unwrap(preflight))
        self._notes |= dict.fromkeys(findings["notes"])
        for cell, digest in findings["environments"].items():
            if self._environments.setdefault(cell, digest) != digest:
                raise ReevalError(
                    Code.WORKER_DIFFERS,
                    f"the environment of {cell} is not the same as on another worker. "
                    "Pin what it fetches to a commit or a version.",
                )
