"""The engine's long calls. The SDK hides their connections, and hanging up is what ends them."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from docker import APIClient
from docker.errors import APIError

if TYPE_CHECKING:
    from requests import Response


@contextmanager
def long_call(client: APIClient, path: str, **request: Any) -> Iterator[Response]:
    """POST, and hang up at exit if the reply has not ended, even on a thread that is reading."""
    url = f"{client.base_url}/v{client.api_version}{path}"
    with client.post(url, stream=True, **request) as response:
        if not response.ok:
            raise APIError(path, response, response.json()["message"])
        with socket.socket(fileno=os.dup(response.raw.fileno())) as connection:
            try:
                yield response
            finally:
                # After its reply's end, the connection is back in the pool for others to use.
                if not response.raw.closed:
                    with suppress(OSError):  # The engine has hung up first.
                        connection.shutdown(socket.SHUT_RDWR)


def output(response: Response) -> Iterator[bytes]:
    """A command's stdout and stderr, which come in frames that start with their length."""
    while header := response.raw.read(8):
        yield response.raw.read(int.from_bytes(header[4:]))


def events(response: Response) -> Iterator[dict[str, Any]]:
    return map(json.loads, filter(None, response.iter_lines()))
