"""A sandbox's only way out: an HTTP proxy and its models' endpoint, on one port."""

from __future__ import annotations

import asyncio
import re
import secrets
import ssl
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import h11

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.host import Trace
from pytest_reeval.egress.broker import Broker
from pytest_reeval.egress.log import MAX_LINES, Line, RequestLog, Via
from pytest_reeval.egress.model_endpoint import ModelEndpoint, Models
from pytest_reeval.egress.policy import Network
from pytest_reeval.egress.relay import Relay, splice
from pytest_reeval.models.meter import Meter
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import (
    ClientPeer,
    Failed,
    HttpError,
    HungUp,
    Refused,
    end_to_end,
    header,
)
from pytest_reeval.network.streams import Plain, Resumed, Stream, Tls, linger
from pytest_reeval.network.swap import Swapper
from pytest_reeval.spec.egress import USERS_MACHINE, Egress, is_host
from pytest_reeval.spec.models import Route

if TYPE_CHECKING:
    from pytest_reeval.egress.authority import Authority


MAX_CONNECTIONS = 256
MAX_CERTIFICATES = 256

_ABSOLUTE = re.compile(r"(https?://[^/?#]*)/?(.*)", re.IGNORECASE)
_TLS_HANDSHAKE = b"\x16"


class EgressProxy:
    """One for each attempt."""

    def __init__(
        self,
        *,
        policy: Egress,
        routes: Sequence[Route],
        variables: Mapping[str, str],
        meter: Meter,
        trace: Trace,
        seed: str | None = None,
    ) -> None:
        """Gateways with one `seed`, which must stay secret, share placeholders and an authority."""
        self._seed = seed.encode() if seed else secrets.token_bytes()
        self._trace = trace
        self._meter = meter
        self._log = RequestLog(trace, self._mask)
        self._network = Network(policy, variables)
        self._broker = Broker(self._seed)
        self._models = Models(routes, variables, meter, self._log, self._stop, policy)
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._closed = False
        self._to_listed: deque[tuple[str, bool, Line]] = deque(maxlen=MAX_LINES)

        self.fatal: asyncio.Future[ReevalError] = asyncio.get_running_loop().create_future()
        """Done as soon as no retry can help the agent: a rejected key, or a spent budget."""

        self.requests = self._log.lines
        self.contacted = self._log.contacted
        self.blocked = self._log.blocked
        self.searches = self._models.searches

    @property
    def model_requests(self) -> int:
        """How many model calls the sandbox has begun, finished or not."""
        return self._models.begun

    @property
    def last_tool_input(self) -> str:
        """What the model last gave its tools, unless the agent has since gone back to it."""
        return self._meter.last_tool_input

    def outages(self) -> Iterator[tuple[str, str]]:
        """Each listed host that failed a check, or the agent's last request to it, and how."""
        requests = list(self._to_listed)
        of_checks = [(host, line) for host, is_check, line in requests if is_check]
        of_agent = {host: line for host, is_check, line in requests if not is_check}
        for host, line in (*of_checks, *of_agent.items()):
            if (status := line["status"]) in (None, 429) or status >= 500:
                yield host, line["reason"] or (f"HTTP {status}" if status else "no reply")

    def endpoint(self, route: Route, port: int) -> ModelEndpoint:
        """How the sandbox reaches a route, given the port on which it reaches `serve`."""
        return self._models.endpoint(route, port)

    def allow(self, host: str, port: int | None = None) -> None:
        """Allow a host whatever the policy says, on one port or on all."""
        host = host.lower().removesuffix(".")
        self._network.automatic.add(f"{host}:{port}" if port else host)

    def broker(
        self, name: str, value: str, hosts: Sequence[str], *, checks_only: bool = False
    ) -> str:
        """A placeholder that becomes `value` in headers sent to `hosts`, which are allowed."""
        placeholder = self._broker.add(name, value, hosts, checks_only)
        self._network.automatic.update(hosts)
        self._trace("broker", f"{name} is lent to {', '.join(hosts)}")
        return placeholder

    def checking(self) -> AbstractContextManager[None]:
        """While this is held, `checks_only` secrets are swapped too."""
        return self._broker.checking()

    def trust(self) -> bytes | None:
        """The certificate that the sandbox must trust, if any secret is brokered.

        The first call imports cryptography, so make it from a thread.
        """
        return self._authority.pem if self._broker else None

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Handle one connection from the sandbox."""
        with closing(Plain(reader, writer)) as stream, suppress(HungUp):
            if len(self._connections) >= MAX_CONNECTIONS:
                reason = f"the sandbox has {MAX_CONNECTIONS} connections open already"
                await ClientPeer(stream).explain(Refused(reason, 503))
                await linger(stream)
            elif not self._closed:
                # A task of our own, so that `close` cancels nothing of the caller's.
                task = asyncio.create_task(self._converse(stream))
                self._connections.add(task)
                task.add_done_callback(self._connections.discard)
                try:
                    await task
                except asyncio.CancelledError:
                    if not self._closed:
                        raise

    async def close(self) -> None:
        """End every connection. Calls that were under way are in the meter when this returns."""
        self._closed = True
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _converse(self, stream: Stream, within: ServerAddress | None = None) -> None:
        """Answer requests in turn. Inside a CONNECT, they are all for the origin `within`."""
        with closing(Relay(stream, self._network, self._log)) as relay:
            try:
                while True:
                    await self._answer(relay, await relay.client.request(), within)
                    if not relay.client.next_cycle():
                        break
            except HttpError as problem:
                await relay.client.explain(problem)
        await linger(stream)

    async def _answer(
        self, relay: Relay, request: h11.Request, within: ServerAddress | None
    ) -> None:
        target = request.target.decode()
        if within:
            await self._forward(relay, request, within, target, connected=True)
        elif request.method == b"CONNECT":
            await self._connect(relay.client, _origin(f"tunnel://{target}"))
        elif absolute := _ABSOLUTE.fullmatch(target):
            await self._forward(relay, request, _origin(absolute[1]), f"/{absolute[2]}")
        else:
            await self._models.answer(relay, request, target)

    async def _forward(
        self,
        relay: Relay,
        request: h11.Request,
        origin: ServerAddress,
        target: str,
        *,
        connected: bool = False,
    ) -> None:
        if self._is_own(origin):
            await self._models.answer(relay, request, target)
            return
        method = request.method.decode()
        via: Via = "decrypted" if origin.scheme == "https" else "http"
        with self._record(method, origin, target, via) as line:
            self._network.check(origin)
            if connected:
                # Hosts that share a front end would otherwise be sent each other's secrets.
                named = _origin(f"{origin.scheme}://{header(request, b'host') or origin.authority}")
                if named.host != origin.host or not target.startswith("/") or method == "CONNECT":
                    raise Refused(f"this connection carries requests for {origin.host} only")
            headers, swapper = end_to_end(request), None
            if self._broker.covers(origin):
                headers, line["substituted"], swapper = self._broker.reveal(origin, headers)
            await relay.forward(origin, method, target, headers, line, swapper)

    async def _connect(self, client: ClientPeer, origin: ServerAddress) -> None:
        async for _ in client.body():
            pass
        if self._is_own(origin):
            await self._converse(await _accept(client), replace(origin, scheme="http"))
        elif self._broker.covers(origin) and is_host(origin.host):
            await self._intercept(await _accept(client), origin)
        else:
            await self._tunnel(origin, client)

    async def _tunnel(self, origin: ServerAddress, inside: ClientPeer | Stream) -> None:
        """`inside` is a client that is waiting for our answer, or the stream of one that had it."""
        with self._record("CONNECT", origin, "", "tunnel") as line:
            self._network.check(origin)
            with closing(await self._network.open(origin)) as outside:
                self._log.note_contact(origin)
                line["status"] = 200
                inside = await _accept(inside) if isinstance(inside, ClientPeer) else inside
                await splice(inside, outside, line)

    async def _intercept(self, inside: Stream, origin: ServerAddress) -> None:
        """A CONNECT to a brokered host, whose first bytes show what it carries."""
        with suppress(OSError):
            first = await inside.read()
            inside = Resumed(first, inside)
            if first.startswith(_TLS_HANDSHAKE):
                await self._decrypt(inside, replace(origin, scheme="https"))
            elif origin.host == USERS_MACHINE:
                # Node tunnels plain HTTP too.
                await self._converse(inside, replace(origin, scheme="http"))
            else:
                await self._tunnel(origin, inside)

    async def _decrypt(self, inside: Stream, origin: ServerAddress) -> None:
        tls = Tls(inside, await self._context_for(origin.host), None)
        try:
            await tls.shake_hands()
        except OSError:
            with self._log.record("CONNECT", origin, "", "decrypted"):
                raise Failed("TLS failed. Does the client trust the gateway's authority?") from None
        await self._converse(tls, origin)

    async def _context_for(self, host: str) -> ssl.SSLContext:
        context = self._contexts.get(host)
        if not context:
            context = await asyncio.to_thread(self._authority.context_for, host)
            if len(self._contexts) < MAX_CERTIFICATES:
                self._contexts[host] = context
        return context

    @contextmanager
    def _record(self, method: str, origin: ServerAddress, target: str, via: Via) -> Iterator[Line]:
        with self._log.record(method, origin, target, via) as line:
            if self._network.lists(origin):
                self._to_listed.append((origin.host_and_port, self._broker.is_checking, line))
            yield line

    @cached_property
    def _authority(self) -> Authority:
        from pytest_reeval.egress.authority import Authority

        return Authority(self._seed)

    def _is_own(self, origin: ServerAddress) -> bool:
        """Clients that ignore NO_PROXY ask the proxy for the models' endpoint."""
        return origin.host_and_port == self._models.own.host_and_port

    def _mask(self, text: str) -> str:
        return Swapper(self._broker.masks | self._models.masks).whole(text.encode()).decode()

    def _stop(self, error: ReevalError) -> None:
        if not self.fatal.done():
            self.fatal.set_result(error)


def _origin(url: str) -> ServerAddress:
    try:
        return ServerAddress.parse(url)
    except ValueError:
        raise Refused("the request does not name a host and a port", 400) from None


async def _accept(client: ClientPeer) -> Stream:
    await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
    return client.switch()
