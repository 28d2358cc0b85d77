"""Attaches to a container's stdio, as asyncio streams.

The SDK's own attach gives a blocking socket, which asyncio cannot take over if it uses TLS. This
module therefore makes that one request itself, with the address and certificates of the SDK's
client.
"""

from __future__ import annotations

import asyncio
import functools
import ssl
import struct
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pytest_reeval.sandbox.docker.engine import socket_path
from pytest_reeval.sandbox.supervisor.multiplexer import WINDOW_BYTES

if TYPE_CHECKING:
    from docker import APIClient

_HEADER = struct.Struct(">BxxxI")
"""Precedes each piece of output, and gives its stream and its length."""

_STDOUT = 1
_STDERR_TAIL_BYTES = 2000


class Demultiplexer(asyncio.StreamReaderProtocol):
    """Feeds stdout to a reader, which finally raises the last line of stderr if there was one."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self.response: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._unparsed = bytearray()
        self._stderr = b""

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        if not self.response.done():
            head, found, rest = self._unparsed.partition(b"\r\n\r\n")
            if not found:
                return
            self.response.set_result(bytes(head))
            self._unparsed = rest
        while len(self._unparsed) >= _HEADER.size:
            stream, length = _HEADER.unpack_from(self._unparsed)
            end = _HEADER.size + length
            if len(self._unparsed) < end:
                return
            payload = bytes(self._unparsed[_HEADER.size : end])
            del self._unparsed[:end]
            if stream == _STDOUT:
                super().data_received(payload)
            else:
                self._stderr = (self._stderr + payload)[-_STDERR_TAIL_BYTES:]

    def eof_received(self) -> bool:
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.response.done():
            self.response.set_result(b"the engine closed the connection")
        if lines := self._stderr.decode(errors="replace").strip().splitlines():
            exc = ConnectionError(lines[-1])
        super().connection_lost(exc)


async def attach(
    client: APIClient, container: str
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Return the container's stdout and stdin. Raises `OSError`."""
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(WINDOW_BYTES)
    protocol = Demultiplexer(reader)
    transport = await _connect(client, protocol)
    try:
        transport.write(
            f"POST /v{client.api_version}/containers/{container}/attach"
            "?stream=1&stdin=1&stdout=1&stderr=1 HTTP/1.1\r\n"
            "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n".encode()
        )
        status = (await protocol.response).partition(b"\r")[0].decode(errors="replace")
        if not status.startswith(("HTTP/1.1 101", "HTTP/1.1 200")):
            raise ConnectionError(f"cannot attach to the container: {status}")
    except BaseException:
        transport.abort()
        raise
    return reader, asyncio.StreamWriter(transport, protocol, reader, loop)


async def _connect(client: APIClient, protocol: asyncio.Protocol) -> asyncio.Transport:
    loop = asyncio.get_running_loop()
    if path := socket_path(client):
        return (await loop.create_unix_connection(lambda: protocol, path))[0]
    url = urlsplit(client.base_url)
    assert url.hostname
    assert url.port
    tls = await asyncio.to_thread(_tls, client) if url.scheme == "https" else None
    return (await loop.create_connection(lambda: protocol, url.hostname, url.port, ssl=tls))[0]


@functools.cache
def _tls(client: APIClient) -> ssl.SSLContext:
    authority = client.verify if isinstance(client.verify, str) else None
    context = ssl.create_default_context(cafile=authority)
    # Python 3.13 turned this on, and the certificates that Docker's manual has you make fail it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not client.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if isinstance(client.cert, tuple):
        context.load_cert_chain(*client.cert)
    return context
