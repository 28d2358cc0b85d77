"""Carrying one client's requests to their servers, and the replies back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

import h11

from pytest_reeval.egress.log import Line, RequestLog
from pytest_reeval.egress.policy import Network
from pytest_reeval.network.connection import Connection, Head, read_reply
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import ClientPeer, Failed, Headers
from pytest_reeval.network.streams import Stream, pump, run_until
from pytest_reeval.network.swap import Swapper
from pytest_reeval.network.websocket import SwappedWebSocket


class Relay:
    """One connection from the sandbox, and the one outward connection that is kept open for it."""

    def __init__(self, stream: Stream, network: Network, log: RequestLog) -> None:
        self.client = ClientPeer(stream)
        self.outward = Connection(network, log.note_contact)

    async def forward(
        self,
        origin: ServerAddress,
        method: str,
        target: str,
        headers: Headers,
        line: Line,
        swapper: Swapper | None,
    ) -> None:
        """Pass on the client's request, with its body and the reply flowing at the same time."""
        server = await self.outward.to(origin)
        await server.send(
            self.outward.head(origin, method, target, headers, plain_reply=bool(swapper))
        )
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
            head, body = await read_reply(server, method, swapper)
            await self.pass_head(head, line)
            if not (switched := head.status_code == 101):
                async for data in body:
                    await self.pass_data(data, line)

        await run_until(asyncio.FIRST_COMPLETED, upload(), download())
        if switched:
            outside = SwappedWebSocket(server.switch(), swapper) if swapper else server.switch()
            await splice(self.client.switch(), outside, line)
        else:
            await self.client.send(h11.EndOfMessage())

    async def pass_head(self, head: Head, line: Line) -> None:
        line["status"] = head.status_code
        await self.client.send(head)

    async def pass_data(self, data: bytes, line: Line) -> None:
        line["received"] += len(data)
        await self.client.send(h11.Data(data))

    def close(self) -> None:
        self.outward.close()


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
