"""Workers that are apart each have a preflight of their own, and none starts before all pass."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import cast

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.run.once import Result, unwrap
from pytest_reeval.run.preflight import Findings


class PreflightBarrier:
    def __init__(self, workers: Iterable[object]) -> None:
        self._missing = set(workers)
        self._notes: dict[str, None] = {}
        self._environments: dict[str, str] = {}
        self._problem: ReevalError | None = None
        self._is_over = asyncio.Event()

    @property
    def has_passed(self) -> bool:
        return self._is_over.is_set() and not self._problem

    def excuse(self, worker: object) -> None:
        self._missing.discard(worker)
        if self._problem or not self._missing:
            self._is_over.set()

    async def answer(self, worker: object, name: str, preflight: Result) -> list[str]:
        """Wait for the others. Gives the notes of all, or raises the first problem of any."""
        try:
            self.enter(preflight)
        except ReevalError as error:
            self._problem = self._problem or ReevalError(error.code, f"on {name}: {error}")
        self.excuse(worker)
        await self._is_over.wait()
        if self._problem:
            raise self._problem
        return list(self._notes)

    def enter(self, preflight: Result) -> None:
        """Raises if it failed, or if it found other environments than those before it."""
        findings = cast(Findings, unwrap(preflight))
        self._notes |= dict.fromkeys(findings["notes"])
        for cell, digest in findings["environments"].items():
            if self._environments.setdefault(cell, digest) != digest:
                raise ReevalError(
                    Code.WORKER_DIFFERS,
                    f"the environment of {cell} is not the same as on another worker. "
                    "Pin what it fetches to a commit or a version.",
                )
