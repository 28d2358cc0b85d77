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

from pytest_reeval.network.streams import CHUNK, Resumed, Stream

MAX_HEAD_BYTES = 64 * 1024

IDLE_SECONDS = 30
"""A connection that has been idle for longer may have been dropped on the way, unannounced."""

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection expect host keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer upgrade".split()
)


class HungUp(Exception):
    """The client went away."""


class HttpError(Exception):
    """Why the gateway answers a request itself."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Refused(HttpError):
    """The request is not allowed."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(status, reason)


class Failed(HttpError):
    """The request is allowed, but its server did not answer it."""

    def __init__(self, reason: str, status: int = 502) -> None:
        super().__init__(status, reason)


def header(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> str:
    return ", ".join(value.decode("latin-1") for key, value in message.headers if key == name)


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers that a proxy passes on, with those that a WebSocket opens with."""
    headers = without(message.headers.raw_items(), *_HOP_BY_HOP)
    if header(message, b"transfer-encoding"):
        headers = without(headers, b"content-length")
    if header(message, b"upgrade").lower() == "websocket":
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return headers


class _Peer(ABC):
    def __init__(
        self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER], patience: float | None
    ) -> None:
        """`patience` is how many seconds the other end may do nothing."""
        self.stream = stream
        self._http = h11.Connection(role, MAX_HEAD_BYTES)
        self._patience = patience
        self._last_heard = time.monotonic()

    @abstractmethod
    def _broken(self, cause: OSError | h11.RemoteProtocolError) -> Exception: ...

    async def receive(self, limit: int = MAX_HEAD_BYTES) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                async with asyncio.timeout(self._patience):
                    self._http.receive_data(await self.stream.read(limit))
        except (OSError, h11.RemoteProtocolError) as error:
            raise self._broken(error) from None
        self._last_heard = time.monotonic()
        return event

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(CHUNK), h11.Data):
            yield bytes(event.data)

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self._http.send(event) or b"" for event in events):
            try:
                async with asyncio.timeout(self._patience):
                    await self.stream.write(data)
            except OSError as error:
                raise self._broken(error) from None

    def next_cycle(self) -> bool:
        """Get ready for another request, if the last one left the connection fit for it."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True

    def switch(self) -> Stream:
        """The raw connection, after a CONNECT or an upgrade."""
        return Resumed(self._http.trailing_data[0], self.stream)


class ClientPeer(_Peer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, h11.SERVER, None)
        self._method = b""

    def _broken(self, cause: OSError | h11.RemoteProtocolError) -> Exception:
        if isinstance(cause, OSError) or self._http.trailing_data[1]:
            return HungUp()
        if cause.error_status_hint == 431:
            return Refused(f"the request's headers are over {MAX_HEAD_BYTES // 1024} KiB", 431)
        return Refused("the request is not valid HTTP/1.1", 400)

    async def request(self) -> h11.Request:
        self._method = b""
        request = await self.receive()
        if not isinstance(request, h11.Request):
            raise HungUp
        self._method = request.method
        return request

    async def body(self) -> AsyncIterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        async for data in super().body():
            yield data

    async def watch(self) -> None:
        """Wait for ever, unless the client hangs up. For use once its request has been read."""
        with suppress(OSError):
            if data := await self.stream.read(MAX_HEAD_BYTES):
                self._http.receive_data(data)
                await asyncio.Event().wait()
        raise HungUp

    async def explain(self, problem: HttpError) -> None:
        """Answer with the problem, unless a reply has begun. Model clients can read this shape."""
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
        await self.send(
            head, h11.Data(b"" if self._method == b"HEAD" else body), h11.EndOfMessage()
        )


class ServerPeer(_Peer):
    def __init__(self, stream: Stream, name: str, patience: float | None = None) -> None:
        super().__init__(stream, h11.CLIENT, patience)
        self._name = name

    def _broken(self, cause: OSError | h11.RemoteProtocolError) -> Exception:
        # The cause is left out because h11 quotes the reply, which may hold a real secret.
        if isinstance(cause, TimeoutError):
            return Failed(f"{self._name} stalled", 504)
        if isinstance(cause, OSError) or self._http.trailing_data[1]:
            return Failed(f"{self._name} closed the connection early")
        return Failed(f"the reply of {self._name} is not valid HTTP/1.1")

    async def response(self) -> h11.Response | h11.InformationalResponse:
        """The final head, or the one that switches protocols."""
        while True:
            head = await self.receive()
            assert isinstance(head, h11.Response | h11.InformationalResponse)
            if head.status_code == 101 or head.status_code >= 200:
                return head

    async def is_reusable(self) -> bool:
        is_stale = time.monotonic() - self._last_heard > IDLE_SECONDS
        if is_stale or not self.next_cycle() or self._http.trailing_data[0]:
            return False
        try:
            # A server that has closed an idle connection has made it readable.
            async with asyncio.timeout(0):
                await self.stream.read()
        except OSError as error:
            return isinstance(error, TimeoutError)
        return False
