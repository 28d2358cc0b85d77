"""The images that container sandboxes start from."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.blocking import in_daemon_thread
from pytest_reeval.sandbox.docker.images.failures import explain_os_error
from pytest_reeval.spec.backend import ImageLayer

if TYPE_CHECKING:
    from docker import APIClient

DEFAULT_BASE = "node:22-bookworm-slim"
CLEANUP_TIMEOUT = 10


async def prepare_image(
    client: APIClient,
    *,
    image: str | None,
    from_: str | None,
    dockerfile: Path | None,
    install: Sequence[str],
    layers: Sequence[ImageLayer],
    host: Host,
    engine: str = "",
) -> str:
    """Return the id of the image that these options describe, and build what it lacks.

    `engine` keeps the locks and logs of its builds apart from those of other engines.
    """
    cancelled = threading.Event()

    def work() -> str:
        from pytest_reeval.sandbox.docker.images.stack import Stack

        stack = Stack(client, engine, host, cancelled)
        try:
            made = stack.as_is(image) if image else stack.build(from_, dockerfile, install, layers)
        except OSError as error:
            raise explain_os_error(error) from None
        return made.id

    done = asyncio.wrap_future(in_daemon_thread(work))
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.wait([asyncio.gather(done, return_exceptions=True)], timeout=CLEANUP_TIMEOUT)
        raise
