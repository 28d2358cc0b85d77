"""Reading a program's output as one JSON object per line."""

from __future__ import annotations

import asyncio
from typing import Any

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.loose_json import load

MAX_LINE_BYTES = 32 * 1024 * 1024


class LineReader:
    """Iterates over a stream's lines, which may be longer than `StreamReader.readline` allows.

    Cancelling a read loses no data.
    """

    def __init__(self, stream: asyncio.StreamReader) -> None:
        self._stream = stream
        self._line = bytearray()

    def __aiter__(self) -> LineReader:
        return self

    async def __anext__(self) -> str:
        while not self._line.endswith(b"\n") and (piece := await self._next_piece()):
            self._line += piece
            if len(self._line) > MAX_LINE_BYTES:
                message = f"the agent printed a line of more than {MAX_LINE_BYTES >> 20} MB"
                raise ReevalError(Code.LIMIT_EXCEEDED, message)
        if not self._line:
            raise StopAsyncIteration
        line, self._line = self._line, bytearray()
        return line.rstrip(b"\r\n").decode(errors="replace")

    async def _next_piece(self) -> bytes:
        try:
            return await self._stream.readuntil(b"\n")
        except asyncio.IncompleteReadError as end:
            return end.partial
        except asyncio.LimitOverrunError as overrun:
            return await self._stream.readexactly(overrun.consumed)


def parse_object(line: str) -> dict[str, Any] | None:
    """Return the JSON object on a line, or None if the line holds anything else."""
    return value if isinstance(value := load(line), dict) else None
