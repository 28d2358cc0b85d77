"""Loopback connections, carried over the channel in both directions."""

from __future__ import annotations

import _socket
import os

from . import loop
from .multiplexer import MAX_CONNECTIONS, ChannelStream, Multiplexer

CONNECTED = b"+"

_accepted: set[ChannelStream] = set()


async def listen(link: Multiplexer, request: ChannelStream, port: int) -> None:
    """Answer with the port, or 0. Each connection to it opens a stream that greets with it."""
    server = _socket.socket()
    try:
        server.bind(("127.0.0.1", port))
    except OSError:
        server.close()
        return request.close(b"0")
    server.listen(MAX_CONNECTIONS)
    server.setblocking(False)
    greeting = b"%d" % server.getsockname()[1]
    request.close(greeting)
    while True:
        await loop.Wait(lambda: len(_accepted) < MAX_CONNECTIONS)
        await loop.readable(server.fileno())
        try:
            fd, _ = server._accept()  # type: ignore[attr-defined]
        except OSError:
            continue
        stream = link.open(greeting)
        _accepted.add(stream)
        loop.start(_bridge(_socket.socket(fileno=fd), stream))


async def connect(stream: ChannelStream, port: int) -> None:
    for family, address in ((_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1")):
        try:
            client = _socket.socket(family)
        except OSError:
            continue
        client.setblocking(False)
        client.connect_ex((address, port))
        await loop.writable(client.fileno())
        if _is_connected(client):
            await stream.write(CONNECTED)
            return await _bridge(client, stream)
        client.close()
    return stream.close()


def _is_connected(client: _socket.socket) -> bool:
    try:
        # Dialling a free port on loopback now and then connects a socket to itself.
        return bool(client.getpeername() != client.getsockname())
    except OSError:
        return False


async def _bridge(peer: _socket.socket, stream: ChannelStream) -> None:
    peer.setblocking(False)
    peer.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    loop.start(_send(os.dup(peer.fileno()), stream))
    while (data := await stream.read()) and await loop.write_all(peer.fileno(), data):
        pass
    try:  # noqa: SIM105 (contextlib is slow to import)
        peer.shutdown(_socket.SHUT_WR)
    except OSError:
        pass
    await stream.until(lambda: stream.ended or stream.closed)
    stream.close()
    peer.close()
    _accepted.discard(stream)


async def _send(fd: int, stream: ChannelStream) -> None:
    while not stream.closed and (data := loop.read_now(fd)) != b"":
        await stream.write(data or b"")
        await loop.readable(fd, unless=lambda: stream.closed)
    stream.end()
    os.close(fd)
