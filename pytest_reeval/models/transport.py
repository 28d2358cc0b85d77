"""Send a request to a model, for an agent or a judge alike, and retry it where that can help.

| The request | What follows |
|---|---|
| meets a busy provider | it is sent again after the run's back-off, for as long as that goes on |
| fails before the caller has any of its reply | it is sent again a few times, within seconds |
| reaches an output limit that the budget lowered | it is sent again with a higher one |
| is refused for a cloud's credentials | it is sent once more, with new ones |
| is refused for the key or for lack of credit | that is raised, as no retry can help |
"""

from __future__ import annotations

import asyncio
import random
import string
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import quote

import h11

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.calls import CallTracker, ModelCall
from pytest_reeval.models.clouds.routes import with_address
from pytest_reeval.models.clouds.sending import SignedRequest, sign_for_cloud
from pytest_reeval.models.keys import authorized, error_masks, key_masks
from pytest_reeval.models.meter import Meter
from pytest_reeval.network.connection import Connection, Head, read_reply
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import Failed, Headers, ServerPeer
from pytest_reeval.network.swap import Swapper
from pytest_reeval.spec.models import Route

SILENCE_SECONDS = 300
"""A provider that sends nothing for this long has stalled."""

MAX_RETRIES = 3
FIRST_PAUSE_SECONDS = 0.5
"""The first pause before a retry, in seconds.

It doubles each time, so a provider that is down costs less than four seconds in all.
"""

MAX_BUSY_SECONDS = 1800
"""How long one request is retried at a busy provider, even if other requests get through."""

HOLD_SECONDS = 5
"""How long the start of a stream is held back, in case an error comes in place of the rest."""

MAX_HELD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ModelRequest:
    """A POST request to a model, with the real key in its headers."""

    route: Route
    origin: ServerAddress
    target: str
    """For a cloud this is the API's ordinary path, which is rewritten on each try."""

    headers: Headers
    body: bytes
    masks: Mapping[bytes, bytes]
    """The replacements to make in the reply, so that an echoed key goes no further."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The host's variables, in which a cloud's credentials are found."""

    @classmethod
    def of(cls, route: Route, path: str, body: bytes, variables: Mapping[str, str]) -> ModelRequest:
        """Build a request of our own, such as a judge's, as opposed to one that an agent sent."""
        route = with_address(route, variables)
        origin, target = destination(route, path)
        own = {"content-type": "application/json", "user-agent": "pytest-reeval"}
        own |= FORMATS[route.api].headers
        headers = [(name.encode(), value.encode()) for name, value in own.items()]
        headers = authorized(headers, route, variables)
        masks = key_masks(route, variables, "[REDACTED]")
        return cls(route, origin, target, headers, body, masks, variables)


@dataclass(frozen=True)
class Receiver:
    """The callbacks that get the final reply. They never see a reply that a retry replaces."""

    head: Callable[[Head], Awaitable[None]]
    data: Callable[[bytes], Awaitable[None]]

    rewritten: Callable[[ServerAddress, str], None] = lambda origin, target: None
    """Is told the real server and target of a request to a cloud."""


def destination(route: Route, path: str) -> tuple[ServerAddress, str]:
    """Return the server and the request target for one of the API's paths."""
    try:
        origin = ServerAddress.parse(route.base_url, trusted=True)
    except ValueError:
        message = f"the base_url of {route.model} must have a valid host and port"
        raise ReevalError(Code.INVALID_OPTION, message) from None
    if route.cloud:
        return origin, path
    return origin, quote("/" + route.url(path).split("/", 3)[-1], safe=string.punctuation)


async def forward(
    request: ModelRequest, connection: Connection, meter: Meter, receiver: Receiver
) -> None:
    """Send an agent's request, and stream the reply to `receiver`.

    Raise `Failed` if no complete reply came, and `ReevalError` for what must end the agent's turn.
    """
    sent = await _send(request, connection, meter, receiver, None)
    last = sent.calls[-1]
    if last.error and last.reason == "busy" and not sent.reply.is_passed_on:
        raise last.error
    if sent.failure:
        raise sent.failure
    await sent.reply.pass_on()


async def forward_unmetered(
    request: ModelRequest,
    connection: Connection,
    receiver: Receiver,
    silence: float = SILENCE_SECONDS,
) -> None:
    """Send a request that uses no tokens, once, and stream the reply to `receiver`."""
    request = _addressed(request)
    signed = await _sign(request, request.body, receiver)
    server = await connection.to(request.origin, silence)
    head, chunks = await _post(request, signed, connection, server)
    await receiver.head(head)
    async for data in chunks:
        await receiver.data(data)


async def fetch(
    request: ModelRequest, connection: Connection, meter: Meter, *, timeout: float
) -> tuple[list[ModelCall], bytes]:
    """Send a request, and return every call that was made for it and the body of the last reply.

    The last call has an `error` if the retries did not help.
    """
    sent = await _send(request, connection, meter, None, timeout)
    return sent.calls, bytes(sent.reply.held)


class _SendResult(NamedTuple):
    calls: list[ModelCall]
    reply: _HeldReply
    failure: Failed | None


async def _send(
    request: ModelRequest,
    connection: Connection,
    meter: Meter,
    receiver: Receiver | None,
    timeout: float | None,
) -> _SendResult:
    """Send a request again and again, as the table at the top of this module says."""
    now, calls, failures = asyncio.get_running_loop().time, [], 0
    request, may_renew = _addressed(request), True
    busy_until = now() + MAX_BUSY_SECONDS
    path = request.target.partition("?")[0]
    may_lower = not path.endswith(FORMATS[request.route.api].fixed_limit_paths)
    while True:
        reply, failure, renew = _HeldReply(receiver), None, None
        try:
            async with meter.request(request.route, request.body, may_lower=may_lower) as tracker:
                with meter.waiting():
                    signed = await _sign(request, tracker.body, receiver)
                renew = signed.renew
                await _exchange(request, signed, connection, tracker, reply, timeout)
        except Failed as error:
            failure = error
        call = tracker.call
        calls.append(call)
        if call.error and call.error.code is Code.KEY_REJECTED and renew and may_renew:
            renew()
            meter.discard(tracker)
            may_renew = False
            continue
        if call.error and call.error.code is not Code.PROVIDER_FAILED:
            raise call.error
        if not call.error:
            again = tracker.was_cut_short
        elif call.reason == "busy":
            again = await meter.back_off(tracker) and now() < busy_until
        else:
            again = failures < MAX_RETRIES and _is_transient(call, failure)
        if reply.is_passed_on or not again:
            return _SendResult(calls, reply, failure)
        meter.discard(tracker)
        if call.error and call.reason != "busy":
            # The jitter keeps requests that failed together from being retried together.
            pause = FIRST_PAUSE_SECONDS * 2**failures * random.SystemRandom().uniform(0.75, 1)
            failures += 1
            with meter.waiting():
                await asyncio.sleep(pause)


def _addressed(request: ModelRequest) -> ModelRequest:
    """Return the request with its cloud's address for the model that it names."""
    if not request.route.cloud:
        return request
    route = with_address(request.route, request.variables)
    return replace(request, route=route, origin=destination(route, request.target)[0])


async def _sign(request: ModelRequest, body: bytes, receiver: Receiver | None) -> SignedRequest:
    """Return what to send on one try. This comes after every wait, as signatures expire."""
    route, target, headers = request.route, request.target, request.headers
    if not route.cloud:
        return SignedRequest(target, headers, body)
    signed = await sign_for_cloud(route, target, headers, body, request.variables)
    if receiver:
        receiver.rewritten(request.origin, signed.target)
    return signed


async def _post(
    request: ModelRequest, signed: SignedRequest, connection: Connection, server: ServerPeer
) -> tuple[Head, AsyncIterator[bytes]]:
    headers = [*signed.headers, (b"Content-Length", b"%d" % len(signed.body))]
    head = connection.head(request.origin, "POST", signed.target, headers, plain_reply=True)
    await server.send(head, h11.Data(signed.body), h11.EndOfMessage())
    masks = {**request.masks, **signed.masks}
    for_errors = Swapper(error_masks(request.route) | masks) if request.route.headers else None
    return await read_reply(server, "POST", Swapper(masks), signed.convert, for_errors=for_errors)


def _is_transient(call: ModelCall, failure: Failed | None) -> bool:
    """Return whether a quick retry may help. A stall is not retried, as it took long enough."""
    if failure:
        return failure.status != 504
    return call.reason == "outage" and not 300 <= (call.status or 0) < 400


class _HeldReply:
    """A reply that is held back from the receiver for as long as a retry could replace it."""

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
    signed: SignedRequest,
    connection: Connection,
    tracker: CallTracker,
    reply: _HeldReply,
    timeout: float | None,
) -> None:
    """Send the request once, and feed the response to both `tracker` and `reply`."""
    now, origin = asyncio.get_running_loop().time, request.origin
    try:
        async with asyncio.timeout(timeout):
            server = await connection.to(origin, SILENCE_SECONDS)
            tracker.sent = True
            reply.head, chunks = await _post(request, signed, connection, server)
            said = {name.decode(): value.decode("latin-1") for name, value in reply.head.headers}
            tracker.begin(reply.head.status_code, said)
            hold_until = now() + HOLD_SECONDS
            async for data in chunks:
                tracker.feed(data)
                await reply.add(data)
                if tracker.can_be_streamed and (tracker.has_begun or now() > hold_until):
                    await reply.pass_on()
    except TimeoutError:
        raise Failed(f"{origin.authority} stalled", 504) from None
