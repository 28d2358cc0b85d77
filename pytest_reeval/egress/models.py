"""The endpoint that an agent takes for its model's API."""

from __future__ import annotations

import asyncio
import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from urllib.parse import parse_qs, quote

import h11

from pytest_reeval.egress import cursor
from pytest_reeval.egress.log import Line, RequestLog
from pytest_reeval.egress.loose_json import load
from pytest_reeval.egress.meter import Meter, ModelCall
from pytest_reeval.egress.network import Origin
from pytest_reeval.egress.peers import Client, Headers, Refused, end_to_end, header, without
from pytest_reeval.egress.relay import Relay
from pytest_reeval.egress.streams import run_until
from pytest_reeval.egress.swap import Swapper, masks
from pytest_reeval.egress.upstream import auth_headers
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.models import Api, Route

MAX_REQUEST_BYTES = 50 * 1024 * 1024
MAX_REQUESTS_AT_ONCE = 32
"""Each is held in memory, so more than these wait their turn."""

SILENCE_SECONDS = 300
"""A provider that sends nothing for this long has stalled."""

SHORTEST_REAL_KEY = 8
"""A shorter key is a local server's dummy, such as "test". Masking it would garble replies."""

# What matches the group `free` makes no tokens, and so is not a model call.
_ENDPOINTS: dict[Api, str] = {
    "anthropic": r"POST /v1/messages(?P<free>/count_tokens)?",
    "openai": r"POST /v1/(chat/completions|responses)|(?P<free>GET /v1/models(/\w[\w.:-]*)*)",
    "google": (
        r"POST /v1(alpha|beta)?/models/(?P<model>[\w.-]+):"
        r"(generateContent|streamGenerateContent|(?P<free>countTokens))"
    ),
}
_KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")


@dataclass(frozen=True)
class Endpoint:
    """What a harness gives its agent as the base URL (without a version) and the API key."""

    url: str
    key: str


@dataclass(frozen=True)
class _Outgoing:
    route: Route
    origin: Origin
    request: h11.Request
    target: str
    body: bytes
    metered: bool


class Models:
    def __init__(
        self,
        routes: Sequence[Route],
        variables: Mapping[str, str],
        meter: Meter,
        log: RequestLog,
        stop: Callable[[ReevalError], None],
    ) -> None:
        self._variables = variables
        self._meter = meter
        self._log = log
        self._stop = stop
        self._room = asyncio.Semaphore(MAX_REQUESTS_AT_ONCE)
        self.begun = 0
        self.own = Origin("http", "127.0.0.1", 0, trusted=True)
        """This endpoint, as the sandbox sees it."""

        self._placeholders = {route: f"reeval_key_{secrets.token_hex(16)}" for route in routes}
        self._logins = {
            route: cursor.CursorLogin(route, placeholder, variables)
            for route, placeholder in self._placeholders.items()
            if route.api == "cursor"
        }

    @property
    def masks(self) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        for route, placeholder in self._placeholders.items():
            if len(key := route.key(self._variables) or "") >= SHORTEST_REAL_KEY:
                found |= masks(key, placeholder)
        return found

    def endpoint(self, route: Route, port: int) -> Endpoint:
        self.own = replace(self.own, port=port)
        return Endpoint(self.own.url, self._placeholders[route])

    async def answer(self, relay: Relay, request: h11.Request, target: str) -> None:
        method = request.method.decode()
        path, _, query = target.partition("?")
        route = self._route_of(request, query)
        if not route:
            with self._log.record(method, self.own, path, "http"):
                raise Refused("the request does not carry the API key of this attempt", 401)
        if route in self._logins:
            await self._answer_cursor(relay, request, route, path)
            return
        origin, target = self._destination(route, path, query)
        with self._log.record(method, origin, target, "http") as line:
            endpoint = re.fullmatch(_ENDPOINTS[route.api], f"{method} {path}")
            if not endpoint:
                raise Refused(f"{method} {path} is not an endpoint that the model's key is lent to")
            async with self._room:
                body = await _read_body(relay.client)
                if metered := not endpoint["free"]:
                    self.begun += 1
                    body, model = _prepare(body, path)
                    model = endpoint.groupdict().get("model") or model or route.model
                    route = replace(route, model=model)
                outgoing = _Outgoing(route, origin, request, target, body, metered)
                exchange = self._exchange(relay, outgoing, line)
                await run_until(asyncio.FIRST_COMPLETED, exchange, relay.client.watch())
            await relay.client.send(h11.EndOfMessage())

    async def _answer_cursor(
        self, relay: Relay, request: h11.Request, route: Route, path: str
    ) -> None:
        method = request.method.decode()
        endpoint = f"{method} {path}"
        origin, target = self._destination(cursor.route_for(route, endpoint), path, "")
        self.begun += endpoint == cursor.RUN
        with self._log.record(method, origin, target, "http") as line:
            try:
                await self._logins[route].answer(
                    relay, request, endpoint, (origin, target), line, self.masks
                )
            except ReevalError as error:
                raise self._give_up(error) from None

    async def _exchange(self, relay: Relay, outgoing: _Outgoing, line: Line) -> None:
        route, origin, body = outgoing.route, outgoing.origin, outgoing.body
        method = outgoing.request.method.decode()
        metering = self._meter.request(route, body, self._stop_if_rejected)
        try:
            headers = self._headers(outgoing, line)
            async with metering if outgoing.metered else nullcontext() as reading:
                server = await relay.connect(origin, SILENCE_SECONDS)
                if reading:
                    reading.sent = True
                line["sent"] = len(body)
                head = relay.head(origin, method, outgoing.target, headers, plain_reply=True)
                await server.send(head, h11.Data(body), h11.EndOfMessage())
                await relay.pass_reply(server, method, line, Swapper(self.masks), reading)
        except ReevalError as error:
            raise self._give_up(error) from None

    def _give_up(self, error: ReevalError) -> Refused:
        self._stop(error)
        return Refused(error.message)

    def _stop_if_rejected(self, call: ModelCall) -> None:
        if call.error and call.error.code is Code.KEY_REJECTED:
            self._stop(call.error)

    def _route_of(self, request: h11.Request, query: str) -> Route | None:
        offered = {header(request, name).rpartition(" ")[2] for name in _KEY_HEADERS}
        offered.update(parse_qs(query).get("key", ()))
        return next((route for route, key in self._placeholders.items() if key in offered), None)

    def _destination(self, route: Route, path: str, query: str) -> tuple[Origin, str]:
        try:
            origin = Origin.parse(route.base_url, trusted=True)
        except ValueError:
            message = f"the base_url of {route.model} must have a valid host and port"
            raise self._give_up(ReevalError(Code.INVALID_OPTION, message)) from None
        target = quote("/" + route.url(path).split("/", 3)[-1], safe=string.punctuation)
        kept = "&".join(part for part in query.split("&") if not part.startswith("key="))
        return origin, f"{target}?{kept}" if kept else target

    def _headers(self, outgoing: _Outgoing, line: Line) -> Headers:
        route, size = outgoing.route, len(outgoing.body)
        framing = (b"content-length", b"transfer-encoding", b"connection", b"upgrade")
        headers = without(end_to_end(outgoing.request), *_KEY_HEADERS, *framing)
        # Anthropic's clients send a key in either header, so the agent's choice is kept.
        bearer = route.api == "anthropic" and not header(outgoing.request, b"x-api-key")
        for name, value in auth_headers(route, self._variables, bearer=bearer).items():
            headers.append((name.encode(), value.encode()))
            line["substituted"] = [route.key_variable]
        return [*headers, (b"Content-Length", b"%d" % size)] if size else headers


async def _read_body(client: Client) -> bytes:
    body = bytearray()
    async for data in client.body():
        body += data
        if len(body) > MAX_REQUEST_BYTES:
            raise Refused(f"a model request may be {MAX_REQUEST_BYTES // 2**20} MiB at most", 413)
    return bytes(body)


def _prepare(body: bytes, path: str) -> tuple[bytes, str | None]:
    """The body to send, and the model that it asks for, which agents change for side jobs."""
    request = load(body)
    if not isinstance(request, dict):
        raise Refused("a model request must be a JSON object, and not compressed", 400)
    options = request.get("stream_options")
    options = options if isinstance(options, dict) else {}
    is_chat_stream = path.endswith("/chat/completions") and request.get("stream")
    if is_chat_stream and not options.get("include_usage"):
        request["stream_options"] = options | {"include_usage": True}
        body = json.dumps(request, separators=(",", ":")).encode()
    model = request.get("model")
    return body, model if isinstance(model, str) else None
