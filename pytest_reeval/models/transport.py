"""Sending a request to a model, for an agent or a judge alike, and when to send it again.

| The request | What follows |
|---|---|
| meets a busy provider | it is sent again after the run's back-off, for as long as that goes on |
| fails before the caller has any of its reply | it is sent again a few times, within seconds |
| reaches an output limit that the budget lowered | it is sent again with a higher one |
| is refused for the key or for lack of credit | that is raised, as no retry can help |
"""

from __future__ import annotations

import asyncio
import random
import string
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

import h11

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.calls import MeteredCall, ModelCall
from pytest_reeval.models.keys import auth_headers, key_masks
from pytest_reeval.models.meter import Meter
from pytest_reeval.network.connection import Connection, Head, read_reply
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import Failed, Headers
from pytest_reeval.network.swap import Swapper
from pytest_reeval.spec.models import Route

SILENCE_SECONDS = 300
"""A provider that sends nothing for this long has stalled."""

MAX_RETRIES = 3
FIRST_PAUSE = 0.5
"""Seconds, doubled each time: a provider that is down costs under four seconds in all."""

LONGEST_BUSY = 1800
"""Seconds for which one request is sent again, however many others get through meanwhile."""

HOLD_SECONDS = 5
"""For how long the start of a stream is kept back, in case an error comes in place of the rest."""

MAX_HELD_BYTES = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    route: Route
    origin: ServerAddress
    target: str
    headers: Headers
    body: bytes
    masks: Mapping[bytes, bytes] = field(default_factory=dict)
    """What to replace in the reply, so that a key which is echoed goes no further."""

    @classmethod
    def of(cls, route: Route, path: str, body: bytes, variables: Mapping[str, str]) -> ModelRequest:
        """One that we wrote ourselves."""
        origin, target = destination(route, path)
        own = {"content-type": "application/json", "user-agent": "pytest-reeval"}
        own |= {**FORMATS[route.api].headers, **auth_headers(route, variables)}
        headers = [(name.encode(), value.encode()) for name, value in own.items()]
        hidden = key_masks(route, variables, "[REDACTED]")
        return cls(
            route=route, origin=origin, target=target, headers=headers, body=body, masks=hidden
        )


@dataclass(frozen=True)
class Receiver:
    """Is given the one reply that counts."""

    head: Callable[[Head], Awaitable[None]]
    data: Callable[[bytes], Awaitable[None]]


def destination(route: Route, path: str) -> tuple[ServerAddress, str]:
    """Where one of the API's own paths is: the server, and the target to ask it for."""
    try:
        origin = ServerAddress.parse(route.base_url, trusted=True)
    except ValueError:
        message = f"the base_url of {route.model} must have a valid host and port"
        raise ReevalError(Code.INVALID_OPTION, message) from None
    return origin, quote("/" + route.url(path).split("/", 3)[-1], safe=string.punctuation)


async def forward(
    request: ModelRequest, connection: Connection, meter: Meter, receiver: Receiver
) -> None:
    """For an agent. Raises `Failed` if no whole reply came, or else what ends the agent's turn."""
    sent = await _send(request, connection, meter, receiver, None)
    if (last := sent.calls[-1]).error and last.reason == "busy" and not sent.reply.is_passed_on:
        raise last.error
    if sent.broken:
        raise sent.broken
    await sent.reply.pass_on()


async def fetch(
    request: ModelRequest, connection: Connection, meter: Meter, *, timeout: float
) -> tuple[list[ModelCall], bytes]:
    """Each call that it took, of which the last may have an error, and the body of its reply."""
    sent = await _send(request, connection, meter, None, timeout)
    return sent.calls, bytes(sent.reply.held)


class _Sent(NamedTuple):
    calls: list[ModelCall]
    reply: _Reply
    broken: Failed | None


async def _send(
    request: ModelRequest,
    connection: Connection,
    meter: Meter,
    receiver: Receiver | None,
    timeout: float | None,
) -> _Sent:
    now, calls, failures = asyncio.get_running_loop().time, [], 0
    busy_until = now() + LONGEST_BUSY
    path = request.target.partition("?")[0]
    may_lower = not path.endswith(FORMATS[request.route.api].fixed_limit_paths)
    while True:
        reply, broken = _Reply(receiver), None
        try:
            async with meter.request(request.route, request.body, may_lower=may_lower) as metered:
                await _exchange(request, connection, metered, reply, timeout)
        except Failed as failure:
            broken = failure
        calls.append(call := metered.call)
        if call.error and call.error.code is not Code.PROVIDER_FAILED:
            raise call.error
        if not call.error:
            again = metered.was_cut_short
        elif call.reason == "busy":
            again = await meter.back_off(metered) and now() < busy_until
        else:
            again = failures < MAX_RETRIES and _is_passing(call, broken)
        if reply.is_passed_on or not again:
            return _Sent(calls, reply, broken)
        meter.discard(metered)
        if call.error and call.reason != "busy":
            # Requests that failed together should not come back together.
            pause = FIRST_PAUSE * 2**failures * random.SystemRandom().uniform(0.75, 1)
            failures += 1
            with meter.waiting():
                await asyncio.sleep(pause)


def _is_passing(call: ModelCall, broken: Failed | None) -> bool:
    """A stall has been waited for long enough."""
    if broken:
        return broken.status != 504
    return call.reason == "outage" and not 300 <= (call.status or 0) < 400


class _Reply:
    """Kept back from the receiver for as long as another try could take its place."""

    def __init__(self, receiver: Receiver | None) -> None:
        self.head: Head | None = None
        self.is_passed_on = False
        self._receiver = receiver
        self.held = bytearray()

    async def add(self, data: bytes) -> None:
        if self._receiver and self.is_passed_on:
            await self._receiver.data(data)
        elif len(self.held) + len(data) > MAX_HELD_BYTES:
            raise Failed(f"the reply is over {MAX_HELD_BYTES >> 20} MiB")
        else:
            self.held += data

    async def pass_on(self) -> None:
        if self._receiver and self.head and not self.is_passed_on:
            self.is_passed_on = True
            await self._receiver.head(self.head)
            await self._receiver.data(bytes(self.held))


async def _exchange(
    request: ModelRequest,
    connection: Connection,
    metered: MeteredCall,
    reply: _Reply,
    timeout: float | None,
) -> None:
    now, body = asyncio.get_running_loop().time, metered.body
    headers = [*request.headers, (b"Content-Length", b"%d" % len(body))]
    try:
        async with asyncio.timeout(timeout):
            server = await connection.to(request.origin, SILENCE_SECONDS)
            metered.sent = True
            head = connection.head(
                request.origin, "POST", request.target, headers, plain_reply=True
            )
            await server.send(head, h11.Data(body), h11.EndOfMessage())
            reply.head, chunks = await read_reply(server, "POST", Swapper(request.masks))
            said = {name.decode(): value.decode("latin-1") for name, value in reply.head.headers}
            metered.begin(reply.head.status_code, said)
            hold_until = now() + HOLD_SECONDS
            async for data in chunks:
                metered.feed(data)
                await reply.add(data)
                if metered.can_be_streamed and (metered.has_begun or now() > hold_until):
                    await reply.pass_on()
    except TimeoutError:
        raise Failed(f"{request.origin.authority} stalled", 504) from None
