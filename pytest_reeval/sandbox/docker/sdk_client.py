"""Creates the Docker SDK's client, and makes it fit for long calls and hundreds at once."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from docker import APIClient
from docker.errors import APIError
from docker.tls import TLSConfig
from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool
from requests import Response
from requests.adapters import HTTPAdapter

MAX_IDLE_CONNECTIONS = 256
# Creating, committing and removing queue up in an engine that runs hundreds of containers.
CALL_SECONDS = 600


def new_client(address: str, tls: TLSConfig | None, version: str) -> APIClient:
    client = APIClient(address, version=version, tls=tls or False, timeout=CALL_SECONDS)
    # Otherwise each call would read HTTP_PROXY and REQUESTS_CA_BUNDLE, and apply them.
    client.trust_env = False
    adapter = client.get_adapter(client.base_url)
    if isinstance(adapter, UnixHTTPAdapter):
        # The SDK keeps a pool for each URL, and closes one that is in use when there are many.
        pool = _UnixPool(client.base_url, adapter.socket_path, CALL_SECONDS, MAX_IDLE_CONNECTIONS)
        adapter.pools[client.base_url] = pool
        adapter.get_connection = lambda url, proxies=None: pool  # type: ignore[method-assign]
    else:
        client.mount(client.base_url, HTTPAdapter(pool_maxsize=MAX_IDLE_CONNECTIONS))
    return client


@contextmanager
def long_call(client: APIClient, path: str, **request: Any) -> Iterator[Response]:
    """POST a request, and close its connection at exit if the response has not ended.

    Only that stops a build or a command, and the SDK's own methods hide the connection. It works
    even while another thread is reading the response.
    """
    url = f"{client.base_url}/v{client.api_version}{path}"
    with client.post(url, stream=True, **request) as response:
        if not response.ok:
            raise APIError(path, response, response.json()["message"])
        with socket.socket(fileno=os.dup(response.raw.fileno())) as connection:
            try:
                yield response
            finally:
                # Once the response has ended, the connection is back in the pool for others to use.
                if not response.raw.closed:
                    with suppress(OSError):  # The engine has closed it first.
                        connection.shutdown(socket.SHUT_RDWR)


def command_output(response: Response) -> Iterator[bytes]:
    """Yield a command's stdout and stderr, which come in frames that start with their length."""
    while header := response.raw.read(8):
        yield response.raw.read(int.from_bytes(header[4:]))


class _UnixPool(UnixHTTPConnectionPool):
    def _new_conn(self) -> Any:
        return _UnixConnection(self.base_url, self.socket_path, CALL_SECONDS)


class _UnixConnection(UnixHTTPConnection):
    def connect(self) -> None:
        # The SDK leaks a socket that fails to connect, which is an error under `-W error`.
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.unix_socket)
