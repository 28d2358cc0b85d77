"""Carries loopback connections between the sandbox and the host, in both directions."""

from __future__ import annotations

import _socket
import os

from . import loop
from .multiplexer import MAX_CONNECTIONS, ChannelStream, Multiplexer

CONNECTED = b"+"

_accepted: set[ChannelStream] = set()


async def listen(multiplexer: Multiplexer, request: ChannelStream, port: int, address: str) -> None:
    """Listen on a port, and answer the request with its number, or with 0 if it is taken.

    Each connection opens a stream to the host, whose payload is the port's number.
    """
    server = _socket.socket()
    try:
        server.bind((address or "127.0.0.1", port))
    except OSError:
        server.close()
        return request.close(b"0")
    server.listen(MAX_CONNECTIONS)
    server.setblocking(False)
    open_payload = b"%d" % server.getsockname()[1]
    request.close(open_payload)
    while True:
        await loop.Wait(lambda: len(_accepted) < MAX_CONNECTIONS)
        await loop.readable(server.fileno())
        try:
            fd, _ = server._accept()  # type: ignore[attr-defined]
        except OSError:
            continue
        stream = multiplexer.open(open_payload)
        _accepted.add(stream)
        loop.start(_bridge(_socket.socket(fileno=fd), stream))


async def connect(stream: ChannelStream, port: int, only: str) -> None:
    """Connect `stream` to a port of loopback or of the address `only`, or else close it."""
    loopback = (_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1")
    for family, address in [(_socket.AF_INET, only)] if only else loopback:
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
        # Connecting to a free loopback port sometimes connects a socket to itself.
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
