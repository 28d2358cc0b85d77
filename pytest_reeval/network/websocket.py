"""Replace byte strings in the messages that a WebSocket server sends."""

from __future__ import annotations

from collections.abc import AsyncIterator

from pytest_reeval.network.streams import CHUNK_BYTES, Stream, StreamWrapper
from pytest_reeval.network.swap import Swapper

_FINAL = _MASKED = 0x80
_EXTENSIONS, _OPCODE, _CONTROL = 0x70, 0x0F, 0x08
_CONTROL_BYTES = 125
"""The most that a control frame can hold, which is also the longest length that fits one byte."""


class SwappedWebSocket(StreamWrapper):
    """A connection to a server after its HTTP 101. A long message is passed on in fragments."""

    def __init__(self, server: Stream, swapper: Swapper) -> None:
        super().__init__(server)
        self._swapper = swapper
        self._frames = self._swapped_frames()

    async def read(self, limit: int = CHUNK_BYTES) -> bytes:
        """Return one whole frame, whatever the limit."""
        return await anext(self._frames, b"")

    async def _swapped_frames(self) -> AsyncIterator[bytes]:
        while start := await self._inner.read(1):
            first, size = start[0], (await self._read_exactly(1))[0]
            is_long_control = first & _CONTROL and size > _CONTROL_BYTES
            if first & _EXTENSIONS or size & _MASKED or is_long_control:
                raise ConnectionError("the frame cannot be checked for secrets")
            if size > _CONTROL_BYTES:
                size = int.from_bytes(await self._read_exactly(2 if size == 126 else 8))
            if first & _CONTROL:
                data = self._swapper.whole(await self._read_exactly(size))
                yield _frame(first, data[:_CONTROL_BYTES])
                continue
            opcode = first & _OPCODE
            while size > CHUNK_BYTES:
                yield _frame(opcode, self._swapper.feed(await self._read_exactly(CHUNK_BYTES)))
                opcode, size = 0, size - CHUNK_BYTES
            data = self._swapper.feed(await self._read_exactly(size))
            rest = self._swapper.flush() if first & _FINAL else b""
            yield _frame(first & _FINAL | opcode, data + rest)

    async def _read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := await self._inner.read(size - len(data))):
                raise ConnectionError("the frame is cut short")
            data += more
        return bytes(data)


def _frame(first: int, data: bytes) -> bytes:
    if (size := len(data)) <= _CONTROL_BYTES:
        return bytes([first, size]) + data
    marker, width = (126, 2) if size < 2**16 else (127, 8)
    return bytes([first, marker]) + size.to_bytes(width) + data
