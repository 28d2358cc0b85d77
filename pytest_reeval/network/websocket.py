"""Swapping byte strings in the messages that a WebSocket's server sends."""

from __future__ import annotations

from collections.abc import AsyncIterator

from pytest_reeval.network.streams import CHUNK, Stream
from pytest_reeval.network.swap import Swapper

_FINAL = _MASKED = 0x80
_EXTENSIONS, _OPCODE, _CONTROL = 0x70, 0x0F, 0x08
_MAX_CONTROL = 125


class SwappedWebSocket:
    """A connection to a server, after its 101. A long message is passed on in fragments."""

    def __init__(self, server: Stream, swapper: Swapper) -> None:
        self._server = server
        self._swapper = swapper
        self._frames = self._swapped_frames()

    async def read(self, limit: int = CHUNK) -> bytes:
        """One whole frame, whatever the limit."""
        return await anext(self._frames, b"")

    async def write(self, data: bytes) -> None:
        await self._server.write(data)

    async def end(self) -> None:
        await self._server.end()

    def close(self) -> None:
        self._server.close()

    async def _swapped_frames(self) -> AsyncIterator[bytes]:
        while start := await self._server.read(1):
            first, size = start[0], (await self._exactly(1))[0]
            if first & _EXTENSIONS or size & _MASKED or (first & _CONTROL and size > _MAX_CONTROL):
                raise ConnectionError("the frame cannot be checked for secrets")
            if size > _MAX_CONTROL:
                size = int.from_bytes(await self._exactly(2 if size == 126 else 8))
            if first & _CONTROL:
                yield _frame(first, self._swapper.whole(await self._exactly(size))[:_MAX_CONTROL])
                continue
            opcode = first & _OPCODE
            while size > CHUNK:
                yield _frame(opcode, self._swapper.feed(await self._exactly(CHUNK)))
                opcode, size = 0, size - CHUNK
            data = self._swapper.feed(await self._exactly(size))
            rest = self._swapper.flush() if first & _FINAL else b""
            yield _frame(first & _FINAL | opcode, data + rest)

    async def _exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := await self._server.read(size - len(data))):
                raise ConnectionError("the frame is cut short")
            data += more
        return bytes(data)


def _frame(first: int, data: bytes) -> bytes:
    if (size := len(data)) <= _MAX_CONTROL:
        return bytes([first, size]) + data
    marker, width = (126, 2) if size < 2**16 else (127, 8)
    return bytes([first, marker]) + size.to_bytes(width) + data
