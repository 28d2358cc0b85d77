"""The images that a run's setup steps leave behind, which are removed when the run ends."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.spec.backend import AnyBackend, Backend


class Snapshots:
    def __init__(self) -> None:
        self._kept: list[tuple[dict[str, Any], str]] = []

    async def keep_image(self, backend: dict[str, Any], image: str) -> None:
        self._kept.append((backend, image))

    async def discard(self) -> None:
        # The newest is removed first, as each may be built on the one before it.
        while self._kept:
            data, image = self._kept.pop()
            backend: Backend = TypeAdapter(AnyBackend).validate_python(data)
            with suppress(ReevalError):
                await backend.discard(image)
