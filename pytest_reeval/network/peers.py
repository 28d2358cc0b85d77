"""The two ends of an HTTP/1.1 exchange: a client in the sandbox, and a server outside it."""

from __future__ import annotations

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus

import h11

from pytest_reeval.network.streams import CHUNK_BYTES, PrefixedStream, Stream

MAX_HEAD_BYTES = 64 * 1024

IDLE_SECONDS = 30
"""A connection that has been idle for longer is not reused, as it may have been dropped."""

Headers = list[tuple[bytes, bytes]]
_Message = h11.Request | h11.Response | h11.InformationalResponse

_HOP_BY_HOP = frozenset(
    b"connection expect host keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer upgrade".split()
)


class Disconnected(Exception):
    """The client closed its connection."""


class HttpError(Exception):
    """A reason for the egress proxy to answer a request itself, with an HTTP status."""

    status: int

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status or self.status


class Refused(HttpError):
    """The request is not allowed."""

    status = 403


class Failed(HttpError):
    """The request is allowed, but its server did not answer it."""

    status = 502


def header(message: _Message, name: bytes) -> str:
    """Return the values of a header joined by commas, or "". `name` must be in lower case."""
    return ", ".join(value.decode("latin-1") for key, value in message.headers if key == name)


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def end_to_end(message: _Message) -> Headers:
    """Return the headers that a proxy passes on, including those that open a WebSocket."""
    headers = without(message.headers.raw_items(), *_HOP_BY_HOP)
    if header(message, b"transfer-encoding"):
        headers = without(headers, b"content-length")
    if header(message, b"upgrade").lower() == "websocket":
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return headers


class _Peer(ABC):
    """The other end of a connection, with which h11 events are exchanged."""

    def __init__(
        self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER], timeout: float | None
    ) -> None:
        """Take `role` on a stream. A read or a write fails after `timeout` seconds."""
        self.stream = stream
        self._http = h11.Connection(role, MAX_HEAD_BYTES)
        self._timeout = timeout
        self._last_read_at = time.monotonic()

    @abstractmethod
    def _translate_error(self, cause: OSError | h11.RemoteProtocolError) -> Exception: ...

    async def receive(self, limit: int = MAX_HEAD_BYTES) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                async with asyncio.timeout(self._timeout):
                    self._http.receive_data(await self.stream.read(limit))
        except (OSError, h11.RemoteProtocolError) as error:
            raise self._translate_error(error) from None
        self._last_read_at = time.monotonic()
        return event

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(CHUNK_BYTES), h11.Data):
            yield bytes(event.data)

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self._http.send(event) or b"" for event in events):
            try:
                async with asyncio.timeout(self._timeout):
                    await self.stream.write(data)
            except OSError as error:
                raise self._translate_error(error) from None

    def next_cycle(self) -> bool:
        """Get ready for another request, and return whether the connection is fit for one."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True

    def switch(self) -> Stream:
        """Return the raw stream, after a CONNECT or an upgrade."""
        return PrefixedStream(self._http.trailing_data[0], self.stream)


class ClientPeer(_Peer):
    """A client whose requests we answer."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, h11.SERVER, None)
        self._method = b""

    def _translate_error(self, cause: OSError | h11.RemoteProtocolError) -> Exception:
        if isinstance(cause, OSError) or self._http.trailing_data[1]:
            return Disconnected()
        if cause.error_status_hint == 431:
            return Refused(f"the request's headers are over {MAX_HEAD_BYTES // 1024} KiB", 431)
        return Refused("the request is not valid HTTP/1.1", 400)

    async def request(self) -> h11.Request:
        self._method = b""
        request = await self.receive()
        if not isinstance(request, h11.Request):
            raise Disconnected
        self._method = request.method
        return request

    async def body(self) -> AsyncIterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        async for data in super().body():
            yield data

    async def wait_for_disconnect(self) -> None:
        """Raise `Disconnected` when the client leaves. Call this after its request is read."""
        with suppress(OSError):
            if data := await self.stream.read(MAX_HEAD_BYTES):
                self._http.receive_data(data)
                await asyncio.Event().wait()
        raise Disconnected

    async def send_error(self, problem: HttpError) -> None:
        """Answer with an error in JSON that model clients can read, unless a reply has begun."""
        if self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        error = {"type": "reeval_gateway", "message": f"reeval: {problem}"}
        body = json.dumps({"error": error}).encode() + b"\n"
        head = h11.Response(
            status_code=problem.status,
            reason=HTTPStatus(problem.status).phrase,
            headers=[
                ("Content-Type", "application/json"),
                ("Content-Length", str(len(body))),
                ("Connection", "close"),
            ],
        )
        data = h11.Data(b"" if self._method == b"HEAD" else body)
        await self.send(head, data, h11.EndOfMessage())


class ServerPeer(_Peer):
    """A server to which we send requests."""

    def __init__(self, stream: Stream, name: str, timeout: float | None = None) -> None:
        super().__init__(stream, h11.CLIENT, timeout)
        self._name = name

    def _translate_error(self, cause: OSError | h11.RemoteProtocolError) -> Exception:
        # The cause is left out because h11 quotes the reply, which may hold a real secret.
        if isinstance(cause, TimeoutError):
            return Failed(f"{self._name} stalled", 504)
        if isinstance(cause, OSError) or self._http.trailing_data[1]:
            return Failed(f"{self._name} closed the connection early")
        return Failed(f"the reply of {self._name} is not valid HTTP/1.1")

    async def response(self) -> h11.Response | h11.InformationalResponse:
        """Return the head of the final response, or of one that switches protocols."""
        while True:
            head = await self.receive()
            assert isinstance(head, h11.Response | h11.InformationalResponse)
            if head.status_code == 101 or head.status_code >= 200:
                return head

    async def is_reusable(self) -> bool:
        is_stale = time.monotonic() - self._last_read_at > IDLE_SECONDS
        if is_stale or not self.next_cycle() or self._http.trailing_data[0]:
            return False
        try:
            # A server that has closed an idle connection has made it readable.
            async with asyncio.timeout(0):
                await self.stream.read()
        except OSError as error:
            return isinstance(error, TimeoutError)
        return False
