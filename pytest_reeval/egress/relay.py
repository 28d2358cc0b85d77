"""Carry one client's requests to their servers, and the replies back."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import h11

from pytest_reeval.egress.log import ActiveRequest, LogLine, RequestLog
from pytest_reeval.network.connection import Connection, Head, read_reply
from pytest_reeval.network.connector import Connector
from pytest_reeval.network.peers import ClientPeer, Failed, Headers
from pytest_reeval.network.streams import Stream, run_until
from pytest_reeval.network.swap import Swapper
from pytest_reeval.network.websocket import SwappedWebSocket


class Relay:
    """One connection from the sandbox, and the outgoing connection that is kept open for it."""

    def __init__(self, stream: Stream, connector: Connector, log: RequestLog) -> None:
        self.client = ClientPeer(stream)
        self.outgoing = Connection(connector, log.note_contact)

    async def forward(
        self, logged: ActiveRequest, headers: Headers, swapper: Swapper | None
    ) -> None:
        """Pass on the client's request, with its body and the reply flowing at the same time."""
        method, origin, target, line = logged
        server = await self.outgoing.to(origin)
        head = self.outgoing.head(origin, method, target, headers, plain_reply=bool(swapper))
        await server.send(head)
        switched = False

        async def upload() -> None:
            # A server may answer and disconnect before it has the body. Its reply then says why.
            with suppress(Failed):
                async for data in self.client.body():
                    line["sent"] += len(data)
                    await server.send(h11.Data(data))
                await server.send(h11.EndOfMessage())
                await self.client.wait_for_disconnect()
            await asyncio.Event().wait()

        async def download() -> None:
            nonlocal switched
            head, body = await read_reply(server, method, swapper)
            await self.pass_head(line, head)
            switched = head.status_code == 101
            if not switched:
                async for data in body:
                    await self.pass_data(line, data)

        await run_until(asyncio.FIRST_COMPLETED, upload(), download())
        if switched:
            outside = SwappedWebSocket(server.switch(), swapper) if swapper else server.switch()
            await splice(self.client.switch(), outside, line)
        else:
            await self.client.send(h11.EndOfMessage())

    async def pass_head(self, line: LogLine, head: Head) -> None:
        line["status"] = head.status_code
        await self.client.send(head)

    async def pass_data(self, line: LogLine, data: bytes) -> None:
        line["received"] += len(data)
        await self.client.send(h11.Data(data))

    def close(self) -> None:
        self.outgoing.close()


async def splice(inside: Stream, outside: Stream, line: LogLine) -> None:
    """Copy bytes both ways until both sides have ended, or one breaks."""

    async def copy(source: Stream, sink: Stream, counter: str) -> None:
        while data := await source.read():
            line[counter] += len(data)
            await sink.write(data)
        await sink.end()

    with suppress(OSError):
        upload, download = copy(inside, outside, "sent"), copy(outside, inside, "received")
        await run_until(asyncio.FIRST_EXCEPTION, upload, download)
