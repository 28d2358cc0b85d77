"""One container's life, from its creation to its removal."""

from __future__ import annotations

import asyncio
import functools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from pytest_reeval.sandbox import leftovers
from pytest_reeval.sandbox.attach import attach
from pytest_reeval.sandbox.blocking import call
from pytest_reeval.spec.errors import Code, ReevalError

if TYPE_CHECKING:
    from docker import APIClient

_REMOVAL_PAUSES = [0.02 * 2**n for n in range(9)]


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Every error of the SDK's calls is an `OSError`."""
    try:
        yield
    except OSError as error:
        reason = " ".join(str(getattr(error, "explanation", None) or error).split())
        if "python3" in reason and "not found" in reason:
            reason = "python3 is not on its PATH. An image needs sh, git and python3."
        raise ReevalError(Code.SANDBOX_FAILED, f"{what}: {reason}") from None


class Container:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def __init__(self, client: APIClient) -> None:
        self._client = client
        self._name = f"reeval-{secrets.token_hex(6)}"

    async def start(self, config: dict[str, Any]) -> None:
        labels = {leftovers.OWNER_LABEL: leftovers.owner(os.getpid())}
        create = functools.partial(self._client.create_container_from_config, name=self._name)
        leftovers.unstarted.add(self._name)
        try:
            with failing_as("the sandbox did not start"):
                await call(create, {**config, "Labels": labels})
                self.reader, self.writer = await attach(self._client, self._name)
                try:
                    await call(self._client.start, self._name)
                except BaseException:
                    self.writer.transport.abort()
                    raise
        except BaseException:
            await self._remove()
            raise
        leftovers.unstarted.discard(self._name)

    async def freeze(self) -> str:
        config = {"Labels": {leftovers.OWNER_LABEL: leftovers.owner(leftovers.image_owner_pid())}}
        with failing_as("the sandbox could not be frozen"):
            image: str = (await call(self._client.commit, self._name, conf=config))["Id"]
        return image

    async def stop(self) -> None:
        try:
            await self._remove()
        finally:
            self.writer.transport.abort()

    async def _remove(self) -> None:
        for pause in _REMOVAL_PAUSES:
            try:
                await call(self._client.remove_container, self._name, v=True, force=True)
                break
            except OSError as error:
                # A conflict is a container that is going by itself, and still holds its image.
                if getattr(error, "status_code", None) != HTTPStatus.CONFLICT:
                    break
            await asyncio.sleep(pause)
        leftovers.unstarted.discard(self._name)
