"""Send HTTP requests over a connection that is kept open, and read their replies."""

from __future__ import annotations

import zlib
from collections.abc import AsyncIterator, Callable

import h11

from pytest_reeval.network.connector import Connector, ServerAddress
from pytest_reeval.network.peers import Failed, Headers, ServerPeer, end_to_end, header, without
from pytest_reeval.network.streams import CHUNK_BYTES
from pytest_reeval.network.swap import Swapper

Head = h11.Response | h11.InformationalResponse

Converter = Callable[[int, Headers, AsyncIterator[bytes]], tuple[Headers, AsyncIterator[bytes]]]
"""Rewrites the headers and the body of a reply, given its status."""


class Connection:
    """Holds at most one connection to a server, and reuses it from one request to the next."""

    def __init__(
        self, connector: Connector, on_open: Callable[[ServerAddress], None] = lambda origin: None
    ) -> None:
        self._connector = connector
        self._on_open = on_open
        self._origin: ServerAddress | None = None
        self._server: ServerPeer | None = None

    async def to(self, origin: ServerAddress, timeout: float | None = None) -> ServerPeer:
        """Return a connection to `origin`. A new one fails after `timeout` seconds of silence."""
        if self._server and self._origin == origin and await self._server.is_reusable():
            return self._server
        self.close()
        self._server = ServerPeer(await self._connector.open(origin), origin.authority, timeout)
        self._origin = origin
        self._on_open(origin)
        return self._server

    def head(
        self,
        origin: ServerAddress,
        method: str,
        target: str,
        headers: Headers,
        *,
        plain_reply: bool,
    ) -> h11.Request:
        """Build the head of a request. With `plain_reply`, ask for no compression."""
        target, routing = self._connector.target_and_headers(origin, target)
        if plain_reply:
            headers = without(headers, b"accept-encoding", b"sec-websocket-extensions")
            headers = [*headers, (b"Accept-Encoding", b"identity")]
        return h11.Request(method=method, target=target, headers=routing + headers)

    def close(self) -> None:
        if self._server:
            self._server.stream.close()
            self._server = None


async def read_reply(
    server: ServerPeer,
    method: str,
    swapper: Swapper | None,
    convert: Converter | None = None,
    *,
    for_errors: Swapper | None = None,
) -> tuple[Head, AsyncIterator[bytes]]:
    """Return the head and the body as a proxy passes them on, with the swapper's values masked.

    `convert` comes before the masking, since the body's own format may hide a value in base64.
    `for_errors` takes the place of `swapper` in a refusal.
    """
    head = await server.response()
    if for_errors and head.status_code >= 300:
        swapper = for_errors
    status, reason, headers = head.status_code, head.reason, end_to_end(head)
    body = server.body()
    if swapper:
        reason = swapper.whole(reason)
        headers = [(swapper.whole(name), swapper.whole(value)) for name, value in headers]
        if method != "HEAD" and status not in (101, 204, 304):
            headers = without(headers, b"content-length", b"content-encoding")
            body = _decoded(body, header(head, b"content-encoding").lower())
            if convert:
                headers, body = convert(status, headers, body)
            body = _swapped(body, swapper)
    return type(head)(status_code=status, reason=reason, headers=headers), body


def _decoded(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Decompress a body, because some servers compress it though they were asked not to."""
    if encoding in ("", "identity"):
        return body
    if encoding in ("gzip", "x-gzip", "deflate"):
        return _inflated(body)
    raise Failed("the reply is compressed in a way that cannot be checked for secrets")


async def _inflated(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress gzip or zlib data in bounded chunks. The data may have several members."""
    gzip_or_zlib = zlib.MAX_WBITS | 32
    inflater = None
    async for data in body:
        while True:
            inflater = inflater or zlib.decompressobj(gzip_or_zlib)
            try:
                plain = inflater.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise Failed("the compressed reply is damaged") from None
            yield plain
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if inflater.eof:
                inflater = None
            if not data and (not inflater or len(plain) < CHUNK_BYTES):
                break
    if inflater:
        raise Failed("the compressed reply is cut short")


async def _swapped(body: AsyncIterator[bytes], swapper: Swapper) -> AsyncIterator[bytes]:
    async for data in body:
        if swapped := swapper.feed(data):
            yield swapped
    if rest := swapper.flush():
        yield rest
