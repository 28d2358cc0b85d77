"""The endpoint that an agent takes for its model's API."""

from __future__ import annotations

import asyncio
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import parse_qs

import h11

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.egress import cursor
from pytest_reeval.egress.log import Line, RequestLog
from pytest_reeval.egress.relay import Relay
from pytest_reeval.egress.web_tools import SEARCH_PATH, without_web_tools
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import merged
from pytest_reeval.models.keys import auth_headers, key_masks
from pytest_reeval.models.loose_json import load
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.transport import ModelRequest, Receiver, destination, forward
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import ClientPeer, Headers, Refused, end_to_end, header, without
from pytest_reeval.network.streams import run_until
from pytest_reeval.network.swap import Swapper
from pytest_reeval.spec.egress import Egress
from pytest_reeval.spec.models import Route

MAX_REQUEST_BYTES = 50 * 1024 * 1024
MAX_REQUESTS_AT_ONCE = 32
"""Each is held in memory, so more than these wait their turn."""

_KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")

_Logged = tuple[ServerAddress, str, Line]


@dataclass(frozen=True)
class ModelEndpoint:
    """What a harness gives its agent as the base URL (without a version) and the API key."""

    url: str
    key: str


@dataclass(frozen=True)
class SearchRequest:
    """What the sandbox asked of OpenAI's search endpoint, and the log's line on how that went."""

    commands: object
    line: Line


class Models:
    def __init__(
        self,
        routes: Sequence[Route],
        variables: Mapping[str, str],
        meter: Meter,
        log: RequestLog,
        stop: Callable[[ReevalError], None],
        policy: Egress,
    ) -> None:
        self._policy = policy
        self._variables = variables
        self._meter = meter
        self._log = log
        self._stop = stop
        self._room = asyncio.Semaphore(MAX_REQUESTS_AT_ONCE)
        self.begun = 0
        self.searches: list[SearchRequest] = []
        self.own = ServerAddress("http", "127.0.0.1", 0, trusted=True)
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
            found |= key_masks(route, self._variables, placeholder)
        return found

    def endpoint(self, route: Route, port: int) -> ModelEndpoint:
        self.own = replace(self.own, port=port)
        return ModelEndpoint(self.own.url, self._placeholders[route])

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
        with self._record(method, route, path, query) as (origin, target, line):
            endpoint = re.fullmatch(FORMATS[route.api].endpoints, f"{method} {path}")
            if not endpoint:
                raise Refused(f"{method} {path} is not an endpoint that the model's key is lent to")
            headers = self._headers(request, route, line)
            if endpoint["free"]:
                await relay.forward(origin, method, target, headers, line, Swapper(self.masks))
                return
            async with self._room:
                body, model = self._prepare(await _read_body(relay.client), path, line)
                self.begun += 1
                line["sent"] = len(body)
                outgoing = ModelRequest(
                    route=replace(
                        route, model=endpoint.groupdict().get("model") or model or route.model
                    ),
                    origin=origin,
                    target=target,
                    headers=without(headers, b"content-length", b"transfer-encoding"),
                    body=body,
                    masks=self.masks,
                )
                receiver = Receiver(
                    partial(relay.pass_head, line=line), partial(relay.pass_data, line=line)
                )
                exchange = forward(outgoing, relay.outward, self._meter, receiver)
                await run_until(asyncio.FIRST_COMPLETED, exchange, relay.client.watch())
            await relay.client.send(h11.EndOfMessage())

    def _prepare(self, body: bytes, path: str, line: Line) -> tuple[bytes, str | None]:
        """The body to send, and the model that it asks for, which agents change for side jobs."""
        given = load(body)
        if not isinstance(given, dict):
            raise Refused("a model request must be a JSON object, and not compressed", 400)
        if path == SEARCH_PATH:
            self.searches.append(SearchRequest(given.get("commands"), line))
        request = without_web_tools(given, path) if self._policy.is_restricted else given
        if path.endswith("/chat/completions") and request.get("stream"):
            request = merged(request, {"stream_options": {"include_usage": True}})
        if request != given:
            body = json.dumps(request, separators=(",", ":")).encode()
        model = request.get("model")
        return body, model if isinstance(model, str) else None

    async def _answer_cursor(
        self, relay: Relay, request: h11.Request, route: Route, path: str
    ) -> None:
        method = request.method.decode()
        endpoint = f"{method} {path}"
        self.begun += endpoint == cursor.RUN
        with self._record(method, cursor.route_for(route, endpoint), path, "") as logged:
            origin, target, line = logged
            await self._logins[route].answer(
                relay, request, endpoint, (origin, target), line, self.masks
            )

    @contextmanager
    def _record(self, method: str, route: Route, path: str, query: str) -> Iterator[_Logged]:
        """Log a request, and stop the agent at an error that no retry of its own can help."""
        with self._stopping():
            origin, target = destination(route, path)
        kept = "&".join(part for part in query.split("&") if not part.startswith("key="))
        target = f"{target}?{kept}" if kept else target
        with self._log.record(method, origin, target, "http") as line, self._stopping():
            yield origin, target, line

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except ReevalError as error:
            self._stop(error)
            raise Refused(error.message) from None

    def _route_of(self, request: h11.Request, query: str) -> Route | None:
        offered = {header(request, name).rpartition(" ")[2] for name in _KEY_HEADERS}
        offered.update(parse_qs(query).get("key", ()))
        return next((route for route, key in self._placeholders.items() if key in offered), None)

    def _headers(self, request: h11.Request, route: Route, line: Line) -> Headers:
        headers = without(end_to_end(request), *_KEY_HEADERS, b"connection", b"upgrade")
        # Anthropic's clients send a key in either header, so the agent's choice is kept.
        bearer = route.api == "anthropic" and not header(request, b"x-api-key")
        for name, value in auth_headers(route, self._variables, bearer=bearer).items():
            headers.append((name.encode(), value.encode()))
            line["substituted"] = [route.key_variable]
        return headers


async def _read_body(client: ClientPeer) -> bytes:
    body = bytearray()
    async for data in client.body():
        body += data
        if len(body) > MAX_REQUEST_BYTES:
            raise Refused(f"a model request may be {MAX_REQUEST_BYTES // 2**20} MiB at most", 413)
    return bytes(body)
