"""Many byte streams over one. The host and the supervisor both run this, each with its own I/O."""

from __future__ import annotations

from struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Protocol

    class Notifier(Protocol):
        """How one side's event loop waits for a stream to change."""

        def ring(self) -> None: ...

        def until(self, condition: Callable[[], object]) -> Awaitable[None]: ...


HEADER = Struct(">BII")
"""A frame's kind, its stream, and the length of its payload."""

OPEN, DATA, CREDIT, END, CLOSE = range(5)

MAX_PAYLOAD = 1 << 20
WINDOW = 1 << 19
"""How many bytes of a stream may be sent before the other side has read any."""

MAX_CONNECTIONS = 512
"""How many connections a sandbox may have open to the host."""


class ProtocolError(Exception):
    """The other side broke the rules, so nothing more that it sends has a meaning."""


class ChannelStream:
    """A two-way pipe. It opens with a greeting, and either side closes it with a farewell."""

    def __init__(self, link: Multiplexer, id: int, bell: Notifier) -> None:
        self.id = id
        self.ended = False
        self.closed = False
        self.farewell = b""
        self.until = bell.until
        self._ring = bell.ring
        self._link = link
        self._inbox = bytearray()
        self._peer_ended = False
        self._credit = WINDOW
        self._unacknowledged = 0

    async def read(self) -> bytes:
        """What has arrived, or nothing at the end."""
        await self.until(lambda: self._inbox or self._peer_ended or self.closed)
        data = bytes(self._inbox)
        self._inbox.clear()
        if self._unacknowledged >= WINDOW // 4:
            self._send(CREDIT, self._unacknowledged.to_bytes(4, "big"))
            self._unacknowledged = 0
        return data

    async def write(self, data: bytes) -> None:
        """Send as fast as the other side reads. Once the stream is closed, data is dropped."""
        rest = memoryview(data)
        while rest and not (self.closed or self.ended):
            size = min(len(rest), self._credit)
            if size:
                self._credit -= size
                self._send(DATA, bytes(rest[:size]))
                rest = rest[size:]
            else:
                await self.until(lambda: self._credit or self.closed)

    def end(self) -> None:
        """Write no more, and go on reading."""
        self.ended = True
        self._send(END)
        self._ring()

    def close(self, farewell: bytes = b"") -> None:
        self._send(CLOSE, farewell)
        self.forget()

    def forget(self) -> None:
        self.closed = True
        self._link.streams.pop(self.id, None)
        self._ring()

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == DATA:
            self._unacknowledged += len(payload)
            if self._unacknowledged > WINDOW:
                raise ProtocolError("more data than there was room for")
            self._inbox += payload
        elif kind == CREDIT:
            self._credit += int.from_bytes(payload, "big")
            if self._credit > WINDOW:
                raise ProtocolError("credit for data that was never sent")
        elif kind == END:
            self._peer_ended = True
        else:
            self.farewell = payload
            self.forget()
        self._ring()

    def _send(self, kind: int, payload: bytes = b"") -> None:
        if not self.closed:
            self._link.send(kind, self.id, payload)


class Multiplexer:
    """One side's streams. The host numbers those it opens from 1, the supervisor from 2."""

    def __init__(
        self,
        first_id: int,
        write: Callable[[bytes], object],
        accept: Callable[[ChannelStream, bytes], None],
        bell: Callable[[], Notifier],
    ) -> None:
        self.streams: dict[int, ChannelStream] = {}
        self._next_id = first_id
        self._write = write
        self._accept = accept
        self._bell = bell
        self._unparsed = bytearray()

    def open(self, greeting: bytes = b"") -> ChannelStream:
        stream = self._add(self._next_id)
        self._next_id += 2
        self.send(OPEN, stream.id, greeting)
        return stream

    def send(self, kind: int, id: int, payload: bytes) -> None:
        self._write(HEADER.pack(kind, id, len(payload)) + payload)

    def receive(self, data: bytes) -> None:
        """Take bytes from the other side, cut anywhere. Raises `ProtocolError`."""
        self._unparsed += data
        while len(self._unparsed) >= HEADER.size:
            kind, id, length = HEADER.unpack_from(self._unparsed)
            if kind > CLOSE or length > MAX_PAYLOAD:
                raise ProtocolError(f"not a frame: {bytes(self._unparsed[:80])!r}")
            end = HEADER.size + length
            if len(self._unparsed) < end:
                return
            payload = bytes(self._unparsed[HEADER.size : end])
            del self._unparsed[:end]
            self._dispatch(kind, id, payload)

    def _dispatch(self, kind: int, id: int, payload: bytes) -> None:
        if kind == OPEN:
            if id in self.streams or id % 2 == self._next_id % 2:
                raise ProtocolError("a stream number that was not free")
            self._accept(self._add(id), payload)
        elif id in self.streams:  # Otherwise the frame crossed our CLOSE on its way.
            self.streams[id].receive(kind, payload)

    def _add(self, id: int) -> ChannelStream:
        self.streams[id] = ChannelStream(self, id, self._bell())
        return self.streams[id]
