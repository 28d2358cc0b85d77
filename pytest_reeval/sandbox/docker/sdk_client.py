"""The Docker SDK's client, made fit for hundreds of calls at once."""

from __future__ import annotations

import socket
from typing import Any

from docker import APIClient
from docker.tls import TLSConfig
from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool
from requests.adapters import HTTPAdapter

MAX_IDLE_CONNECTIONS = 256
# Creating, committing and removing queue up in an engine that runs hundreds of containers.
CALL_TIMEOUT = 600


def new_client(address: str, tls: TLSConfig | None, version: str) -> APIClient:
    client = APIClient(address, version=version, tls=tls or False, timeout=CALL_TIMEOUT)
    # Or else HTTP_PROXY and REQUESTS_CA_BUNDLE would apply to the engine, and be read every call.
    client.trust_env = False
    adapter = client.get_adapter(client.base_url)
    if isinstance(adapter, UnixHTTPAdapter):
        # The SDK keeps a pool for each URL, and closes one that is in use when there are many.
        pool = _Pool(client.base_url, adapter.socket_path, CALL_TIMEOUT, MAX_IDLE_CONNECTIONS)
        adapter.pools[client.base_url] = pool
        adapter.get_connection = lambda url, proxies=None: pool  # type: ignore[method-assign]
    else:
        client.mount(client.base_url, HTTPAdapter(pool_maxsize=MAX_IDLE_CONNECTIONS))
    return client


class _Pool(UnixHTTPConnectionPool):
    def _new_conn(self) -> Any:
        return _Connection(self.base_url, self.socket_path, CALL_TIMEOUT)


class _Connection(UnixHTTPConnection):
    def connect(self) -> None:
        # The SDK leaks a socket that fails to connect, which is an error under `-W error`.
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.unix_socket)
