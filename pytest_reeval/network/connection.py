"""One connection to a server, kept open from one request to the next."""

from __future__ import annotations

import zlib
from collections.abc import AsyncIterator, Callable

import h11

from pytest_reeval.network.connector import Connector, ServerAddress
from pytest_reeval.network.peers import Failed, Headers, ServerPeer, end_to_end, header, without
from pytest_reeval.network.streams import CHUNK
from pytest_reeval.network.swap import Swapper

Head = h11.Response | h11.InformationalResponse


class Connection:
    def __init__(
        self, connector: Connector, on_open: Callable[[ServerAddress], None] = lambda origin: None
    ) -> None:
        self._connector = connector
        self._on_open = on_open
        self._origin: ServerAddress | None = None
        self._server: ServerPeer | None = None

    async def to(self, origin: ServerAddress, patience: float | None = None) -> ServerPeer:
        if self._server and self._origin == origin and await self._server.is_reusable():
            return self._server
        self.close()
        self._server = ServerPeer(await self._connector.open(origin), origin.authority, patience)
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
        target, first = self._connector.address(origin, target)
        if plain_reply:
            headers = without(headers, b"accept-encoding", b"sec-websocket-extensions")
            headers = [*headers, (b"Accept-Encoding", b"identity")]
        return h11.Request(method=method, target=target, headers=first + headers)

    def close(self) -> None:
        if self._server:
            self._server.stream.close()
            self._server = None


async def read_reply(
    server: ServerPeer, method: str, swapper: Swapper | None
) -> tuple[Head, AsyncIterator[bytes]]:
    """The head and the body as a proxy passes them on, with the swapper's values masked."""
    head = await server.response()
    status, reason, headers = head.status_code, head.reason, end_to_end(head)
    body = server.body()
    if swapper:
        reason = swapper.whole(reason)
        headers = [(swapper.whole(name), swapper.whole(value)) for name, value in headers]
        if method != "HEAD" and status not in (101, 204, 304):
            headers = without(headers, b"content-length", b"content-encoding")
            body = _swapped(_decoded(body, header(head, b"content-encoding")), swapper)
    return type(head)(status_code=status, reason=reason, headers=headers), body


def _decoded(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Some servers compress a reply though they were asked not to."""
    if encoding.lower() in ("", "identity"):
        return body
    if encoding.lower() in ("gzip", "x-gzip", "deflate"):
        return _inflated(body)
    raise Failed("the reply is compressed in a way that cannot be checked for secrets")


async def _inflated(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    gzip_or_zlib = zlib.MAX_WBITS | 32
    inflater = None
    async for data in body:
        while True:
            inflater = inflater or zlib.decompressobj(gzip_or_zlib)
            try:
                plain = inflater.decompress(data, CHUNK)
            except zlib.error:
                raise Failed("the compressed reply is damaged") from None
            yield plain
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if inflater.eof:
                inflater = None
            if not data and (not inflater or len(plain) < CHUNK):
                break
    if inflater:
        raise Failed("the compressed reply is cut short")


async def _swapped(body: AsyncIterator[bytes], swapper: Swapper) -> AsyncIterator[bytes]:
    async for data in body:
        if swapped := swapper.feed(data):
            yield swapped
    if rest := swapper.flush():
        yield rest
