"""Carrying one client's requests to their servers, and the replies back."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Protocol

import h11

from pytest_reeval.egress.log import Line, RequestLog
from pytest_reeval.egress.network import Network, Origin
from pytest_reeval.egress.peers import (
    Client,
    Failed,
    Headers,
    Server,
    end_to_end,
    header,
    without,
)
from pytest_reeval.egress.streams import CHUNK, Stream, pump, run_until
from pytest_reeval.egress.swap import Swapper


class Witness(Protocol):
    """Sees a reply just before the client does."""

    def begin(self, status: int, headers: dict[str, str]) -> None: ...

    def feed(self, data: bytes) -> None: ...


class Relay:
    """One connection from the sandbox, and the one outward connection that is kept open for it."""

    def __init__(self, stream: Stream, network: Network, log: RequestLog) -> None:
        self.client = Client(stream)
        self._network = network
        self._log = log
        self._origin: Origin | None = None
        self._server: Server | None = None

    async def forward(
        self,
        origin: Origin,
        method: str,
        target: str,
        headers: Headers,
        line: Line,
        swapper: Swapper | None,
    ) -> None:
        """Pass on the client's request, with its body and the reply flowing at the same time."""
        server = await self.connect(origin)
        await server.send(self.head(origin, method, target, headers, plain_reply=bool(swapper)))
        switched = False

        async def upload() -> None:
            # A server may answer and hang up before it has the body. Its reply says why.
            with suppress(Failed):
                async for data in self.client.body():
                    line["sent"] += len(data)
                    await server.send(h11.Data(data))
                await server.send(h11.EndOfMessage())
                await self.client.watch()
            await asyncio.Event().wait()

        async def download() -> None:
            nonlocal switched
            switched = await self.pass_reply(server, method, line, swapper) == 101

        await run_until(asyncio.FIRST_COMPLETED, upload(), download())
        if switched:
            await splice(self.client.switch(), server.switch(), line)
        else:
            await self.client.send(h11.EndOfMessage())

    async def connect(self, origin: Origin, patience: float | None = None) -> Server:
        if self._server and self._origin == origin and await self._server.is_reusable():
            return self._server
        self.close()
        self._server = Server(await self._network.open(origin), origin.authority, patience)
        self._origin = origin
        self._log.note_contact(origin)
        return self._server

    def head(
        self, origin: Origin, method: str, target: str, headers: Headers, *, plain_reply: bool
    ) -> h11.Request:
        target, first = self._network.address(origin, target)
        if plain_reply:
            headers = [*without(headers, b"accept-encoding"), (b"Accept-Encoding", b"identity")]
        return h11.Request(method=method, target=target, headers=first + headers)

    async def pass_reply(
        self,
        server: Server,
        method: str,
        line: Line,
        swapper: Swapper | None,
        witness: Witness | None = None,
    ) -> int:
        """Pass on all of a reply but its end, which the caller sends. Returns its status."""
        head = await server.response()
        status, reason, headers = head.status_code, head.reason, end_to_end(head)
        body = server.body()
        if swapper:
            reason = swapper.whole(reason)
            headers = [(swapper.whole(name), swapper.whole(value)) for name, value in headers]
            if method != "HEAD" and status not in (101, 204, 304):
                headers = without(headers, b"content-length", b"content-encoding")
                body = _swapped(_decoded(body, header(head, b"content-encoding")), swapper)
        line["status"] = status
        if witness:
            witness.begin(status, {"content-type": header(head, b"content-type")})
        await self.client.send(type(head)(status_code=status, reason=reason, headers=headers))
        if status != 101:
            async for data in body:
                line["received"] += len(data)
                if witness:
                    witness.feed(data)
                await self.client.send(h11.Data(data))
        return status

    def close(self) -> None:
        if self._server:
            self._server.stream.close()
            self._server = None


async def splice(inside: Stream, outside: Stream, line: Line) -> None:
    """Copy bytes both ways until both sides have ended, or one breaks."""

    def counter(field: str) -> Callable[[int], None]:
        return lambda size: line.update({field: line[field] + size})

    with suppress(OSError):
        await run_until(
            asyncio.FIRST_EXCEPTION,
            pump(inside, outside, counter("sent")),
            pump(outside, inside, counter("received")),
        )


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
