"""Carries many byte streams over one. The host and the supervisor each supply their own I/O."""

from __future__ import annotations

from struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Protocol

    class Notifier(Protocol):
        """Lets one side's event loop wait until a stream changes."""

        def notify(self) -> None: ...

        def until(self, condition: Callable[[], object]) -> Awaitable[None]: ...


HEADER = Struct(">BII")
"""A frame's kind, its stream's id, and the length of its payload."""

OPEN, DATA, CREDIT, END, CLOSE = range(5)

MAX_PAYLOAD_BYTES = 1 << 20
WINDOW_BYTES = 1 << 19
"""How many bytes of a stream may be sent before the other side has read any."""

MAX_CONNECTIONS = 512
"""How many connections a sandbox may have open to the host."""


class ProtocolError(Exception):
    """The other side broke the protocol, so nothing more that it sends can be understood."""


class ChannelStream:
    """A two-way pipe. The frames that open and close it can each carry a payload."""

    def __init__(self, multiplexer: Multiplexer, id: int, notifier: Notifier) -> None:
        self.id = id
        self.ended = False
        self.closed = False
        self.close_payload = b""
        self.until = notifier.until
        self._notify = notifier.notify
        self._multiplexer = multiplexer
        self._inbox = bytearray()
        self._peer_ended = False
        self._credit = WINDOW_BYTES
        self._unacknowledged = 0

    async def read(self) -> bytes:
        """Wait for data and return all that has arrived, or no bytes at the end of the stream."""
        await self.until(lambda: self._inbox or self._peer_ended or self.closed)
        data = bytes(self._inbox)
        self._inbox.clear()
        if self._unacknowledged >= WINDOW_BYTES // 4:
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
        """Tell the other side that no more will be written. Reading can go on."""
        self.ended = True
        self._send(END)
        self._notify()

    def close(self, close_payload: bytes = b"") -> None:
        self._send(CLOSE, close_payload)
        self.forget()

    def forget(self) -> None:
        """Close this side without telling the other."""
        self.closed = True
        self._multiplexer.streams.pop(self.id, None)
        self._notify()

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == DATA:
            self._unacknowledged += len(payload)
            if self._unacknowledged > WINDOW_BYTES:
                raise ProtocolError("more data than there was room for")
            self._inbox += payload
        elif kind == CREDIT:
            self._credit += int.from_bytes(payload, "big")
            if self._credit > WINDOW_BYTES:
                raise ProtocolError("credit for data that was never sent")
        elif kind == END:
            self._peer_ended = True
        else:
            self.close_payload = payload
            self.forget()
        self._notify()

    def _send(self, kind: int, payload: bytes = b"") -> None:
        if not self.closed:
            self._multiplexer.send(kind, self.id, payload)


class Multiplexer:
    """One side's streams. Those that the host opens have odd ids, and the supervisor's even."""

    def __init__(
        self,
        first_id: int,
        write: Callable[[bytes], object],
        accept: Callable[[ChannelStream, bytes], None],
        notifier: Callable[[], Notifier],
    ) -> None:
        self.streams: dict[int, ChannelStream] = {}
        self._next_id = first_id
        self._write = write
        self._accept = accept
        self._notifier = notifier
        self._unparsed = bytearray()

    def open(self, open_payload: bytes = b"") -> ChannelStream:
        stream = self._add(self._next_id)
        self._next_id += 2
        self.send(OPEN, stream.id, open_payload)
        return stream

    def send(self, kind: int, id: int, payload: bytes) -> None:
        self._write(HEADER.pack(kind, id, len(payload)) + payload)

    def receive(self, data: bytes) -> None:
        """Handle bytes from the other side, which may end in mid-frame. Raises `ProtocolError`."""
        self._unparsed += data
        while len(self._unparsed) >= HEADER.size:
            kind, id, length = HEADER.unpack_from(self._unparsed)
            if kind > CLOSE or length > MAX_PAYLOAD_BYTES:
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
        elif id in self.streams:  # Otherwise it was sent before our CLOSE arrived.
            self.streams[id].receive(kind, payload)

    def _add(self, id: int) -> ChannelStream:
        self.streams[id] = ChannelStream(self, id, self._notifier())
        return self.streams[id]
