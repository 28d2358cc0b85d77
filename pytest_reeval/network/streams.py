"""Byte streams, plain or under TLS, and ways to run two of them at once."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

CHUNK = 256 * 1024
LINGER_SECONDS = 5


class Stream(Protocol):
    async def read(self, limit: int = CHUNK) -> bytes:
        """What has arrived, or nothing at the end. Cancelling it loses no bytes."""

    async def write(self, data: bytes) -> None: ...

    async def end(self) -> None:
        """Say that nothing more will be written."""

    def close(self) -> None: ...


class Plain:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._ended = False

    async def read(self, limit: int = CHUNK) -> bytes:
        return await self._reader.read(limit)

    async def write(self, data: bytes) -> None:
        if self._ended:
            raise BrokenPipeError
        self._writer.write(data)
        await self._writer.drain()

    async def end(self) -> None:
        self._ended = True
        self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()


class Resumed:
    """A stream whose first bytes somebody else has read already."""

    def __init__(self, first: bytes, rest: Stream) -> None:
        self._first = first
        self._rest = rest

    async def read(self, limit: int = CHUNK) -> bytes:
        data, self._first = self._first[:limit], self._first[limit:]
        return data or await self._rest.read(limit)

    async def write(self, data: bytes) -> None:
        await self._rest.write(data)

    async def end(self) -> None:
        await self._rest.end()

    def close(self) -> None:
        self._rest.close()


class Tls:
    """TLS over any stream. asyncio's own cannot start from bytes that were read already."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """Without a `server_name` to verify, this end is the server."""
        self._inner = inner
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._fill()
            else:
                return await self._flush()

    async def read(self, limit: int = CHUNK) -> bytes:
        data = bytearray()
        while len(data) < limit:
            try:
                record = self._tls.read(min(limit - len(data), 16 * 1024))
            except ssl.SSLWantReadError:
                if data:
                    break
                await self._fill()
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                break
            else:
                if not record:
                    break
                data += record
        return bytes(data)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._tls.write(rest) :]
        await self._flush()

    async def end(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()

    async def _fill(self) -> None:
        await self._flush()
        if data := await self._inner.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        if data := self._outgoing.read():
            await self._inner.write(data)


async def linger(stream: Stream) -> None:
    """End a stream gently. Closing on a peer that is still sending would lose it our answer."""
    with suppress(OSError):
        await stream.end()
        async with asyncio.timeout(LINGER_SECONDS):
            while await stream.read():
                pass


async def pump(source: Stream, sink: Stream, count: Callable[[int], None]) -> None:
    while data := await source.read():
        count(len(data))
        await sink.write(data)
    await sink.end()


async def run_until(when: str, *works: Coroutine[Any, Any, object]) -> None:
    """Run `works` until `asyncio.wait` would return, stop the rest, and raise what was raised."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=when)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()
