"""Connections between the host and a sandbox's loopback, as ordinary asyncio streams."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.supervisor.multiplexer import (
    MAX_CONNECTIONS,
    WINDOW_BYTES,
    ChannelStream,
)
from pytest_reeval.sandbox.supervisor.ports import CONNECTED
from pytest_reeval.sandbox.transport.channel import Channel

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Tunnels:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._handlers: dict[bytes, Handler] = {}
        self._serving = 0
        channel.accept = self._accept

    async def listen(self, handler: Handler, port: int, address: str = "") -> int:
        if not (bound := await self._channel.ask("listen", port=port, address=address)):
            raise ReevalError(Code.SANDBOX_FAILED, f"port {port} is taken in the sandbox")
        self._handlers[b"%d" % bound] = handler
        return bound

    def _accept(self, stream: ChannelStream, port: bytes) -> None:
        # The limit is twice the supervisor's, since a handler can outlive its connection.
        if port in self._handlers and self._serving < 2 * MAX_CONNECTIONS:
            self._serving += 1
            self._channel.create_task(self._serve(self._handlers[port], stream))
        else:
            stream.close()

    async def connect(
        self, port: int, address: str = ""
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        stream = self._channel.request("connect", port=port, address=address)
        try:
            if not (first := await stream.read()):
                self._channel.check()
                raise ConnectionRefusedError(f"nothing listens on port {port} in the sandbox")
            return await asyncio.open_connection(
                sock=self._socket_for(stream, first.removeprefix(CONNECTED))
            )
        except BaseException:
            stream.close()
            raise

    async def _serve(self, handler: Handler, stream: ChannelStream) -> None:
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader(WINDOW_BYTES // 2)
        made: list[asyncio.StreamWriter] = []
        # A callback marks this as a server's protocol, which `start_tls` depends on.
        protocol = asyncio.StreamReaderProtocol(reader, lambda reader, writer: made.append(writer))
        try:
            await loop.connect_accepted_socket(lambda: protocol, self._socket_for(stream))
            with suppress(ConnectionError):
                await handler(reader, made[0])
        finally:
            self._serving -= 1
            (made[0] if made else stream).close()

    def _socket_for(self, stream: ChannelStream, first: bytes = b"") -> socket.socket:
        """Return a real socket for a stream, so that TLS and the rest of asyncio work on it."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._channel.create_task(_bridge(ours, stream, first))
        return theirs


async def _bridge(peer: socket.socket, stream: ChannelStream, first: bytes) -> None:
    loop = asyncio.get_running_loop()
    sending = asyncio.create_task(_send(peer, stream))
    try:
        with suppress(OSError):
            await loop.sock_sendall(peer, first)
            while data := await stream.read():
                await loop.sock_sendall(peer, data)
            peer.shutdown(socket.SHUT_WR)
        await stream.until(lambda: stream.ended or stream.closed)
    finally:
        stream.close()
        sending.cancel()
        sending.add_done_callback(lambda task: peer.close())


async def _send(peer: socket.socket, stream: ChannelStream) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while not stream.closed and (data := await loop.sock_recv(peer, WINDOW_BYTES // 2)):
            await stream.write(data)
    stream.end()
