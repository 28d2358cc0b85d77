"""Byte streams over a socket or TLS, and a helper that runs both directions at once."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

CHUNK_BYTES = 256 * 1024
LINGER_SECONDS = 5


class Stream(Protocol):
    async def read(self, limit: int = CHUNK_BYTES) -> bytes:
        """Return the bytes that have arrived, or b"" at the end. Cancelling it loses no bytes."""

    async def write(self, data: bytes) -> None: ...

    async def end(self) -> None:
        """Tell the other end that nothing more will be written."""

    def close(self) -> None: ...


class SocketStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._ended = False

    async def read(self, limit: int = CHUNK_BYTES) -> bytes:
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


class StreamWrapper:
    """The base of a stream that changes what is read from another, and passes on the rest."""

    def __init__(self, inner: Stream) -> None:
        self._inner = inner

    async def write(self, data: bytes) -> None:
        await self._inner.write(data)

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()


class PrefixedStream(StreamWrapper):
    """A stream that first gives back some bytes that were already read from it."""

    def __init__(self, prefix: bytes, inner: Stream) -> None:
        super().__init__(inner)
        self._prefix = prefix

    async def read(self, limit: int = CHUNK_BYTES) -> bytes:
        data, self._prefix = self._prefix[:limit], self._prefix[limit:]
        return data or await self._inner.read(limit)


class TlsStream(StreamWrapper):
    """TLS over any stream. The TLS of asyncio cannot start from bytes that were already read."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """Be the client and verify `server_name`, or be the server if there is no name."""
        super().__init__(inner)
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._fill()
            else:
                return await self._flush()

    async def read(self, limit: int = CHUNK_BYTES) -> bytes:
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
    """End a stream, and discard what the other end still sends for a few seconds.

    Closing at once would reset the connection, and the other end could lose our answer.
    """
    with suppress(OSError):
        await stream.end()
        async with asyncio.timeout(LINGER_SECONDS):
            while await stream.read():
                pass


async def run_until(when: str, *coroutines: Coroutine[Any, Any, object]) -> None:
    """Run coroutines until the `asyncio.wait` condition `when` holds, then cancel the rest.

    If one of those that finished raised an exception, raise it.
    """
    tasks = [asyncio.create_task(work) for work in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=when)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()
