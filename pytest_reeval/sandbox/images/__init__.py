"""The images that container sandboxes start from."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_reeval.sandbox.images.failures import explain_os_error
from pytest_reeval.spec.backend import ImageLayer
from pytest_reeval.spec.host import Host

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
) -> str:
    """Return the id of the image that these options describe, and build what it lacks."""
    cancelled = threading.Event()
    outcome: Future[str] = Future()

    def work() -> None:
        try:
            from pytest_reeval.sandbox.images.stack import Stack

            stack = Stack(client, host, cancelled)
            made = stack.as_is(image) if image else stack.build(from_, dockerfile, install, layers)
            outcome.set_result(made.id)
        except OSError as error:
            outcome.set_exception(explain_os_error(error))
        except BaseException as error:
            outcome.set_exception(error)

    # Python waits for an executor's threads at exit, which an engine that hangs would block.
    threading.Thread(target=work, name="reeval-image", daemon=True).start()
    done = asyncio.wrap_future(outcome)
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.wait([asyncio.gather(done, return_exceptions=True)], timeout=CLEANUP_TIMEOUT)
        raise
