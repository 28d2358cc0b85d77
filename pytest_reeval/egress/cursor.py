"""Cursor's service, which takes a key once and from then on the token that it gave for it.

That token could make new keys. So it stays here too, and is lent only to what a run needs.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import h11

from pytest_reeval.egress.log import Line
from pytest_reeval.egress.relay import Relay
from pytest_reeval.models.apis.reader import MAX_MESSAGE_LENGTH
from pytest_reeval.models.keys import auth_headers, rejected_key
from pytest_reeval.models.loose_json import dig, load
from pytest_reeval.models.routing import PROVIDERS
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import (
    ClientPeer,
    Failed,
    Headers,
    Refused,
    ServerPeer,
    end_to_end,
    without,
)
from pytest_reeval.network.swap import Swapper, masks
from pytest_reeval.spec.models import Route

MAX_EXCHANGE_BYTES = 64 * 1024
EXCHANGE_SECONDS = 60

RUN = "POST /agent.v1.AgentService/RunSSE"
_EXCHANGE = "POST /auth/exchange_user_api_key"
_CATALOGUE = "GET /v1/models"
_CATALOGUE_URL = "https://api.cursor.com"

# The SDK does without the two others that it calls. TrackEvents is its telemetry, and
# GetServerConfig may switch it to HTTP/2, which the gateway does not speak.
_TAKE_THE_TOKEN = (
    RUN,
    "POST /aiserver.v1.BidiService/BidiAppend",
    "POST /aiserver.v1.AnalyticsService/BootstrapStatsig",
    "POST /aiserver.v1.DashboardService/GetUserPrivacyMode",
    "POST /aiserver.v1.DashboardService/GetTeamAdminSettingsOrEmptyIfNotInTeam",
    "POST /aiserver.v1.DashboardService/GetTeamReposOrEmptyIfNotInTeam",
)


def route_for(route: Route, endpoint: str) -> Route:
    """The list of models has a host of its own, unless the user gave a `base_url`."""
    is_apart = endpoint == _CATALOGUE and route.base_url == PROVIDERS["cursor"].base_url
    return replace(route, base_url=_CATALOGUE_URL) if is_apart else route


class CursorLogin:
    """To the sandbox, the key and the token are one and the same placeholder."""

    def __init__(self, route: Route, placeholder: str, variables: Mapping[str, str]) -> None:
        self._route = route
        self._placeholder = placeholder
        self._variables = variables
        self._token = ""

    async def answer(
        self,
        relay: Relay,
        request: h11.Request,
        endpoint: str,
        destination: tuple[ServerAddress, str],
        line: Line,
        key_masks: Mapping[bytes, bytes],
    ) -> None:
        origin, target = destination
        headers = without(end_to_end(request), b"authorization") + self._credential(endpoint)
        line["substituted"] = [self._route.key_variable]
        swapper = Swapper({**key_masks, **masks(self._token, self._placeholder)})
        if endpoint == _EXCHANGE:
            server = await relay.outward.to(origin, EXCHANGE_SECONDS)
            await server.send(relay.outward.head(origin, "POST", target, headers, plain_reply=True))
            # A run must not inherit this connection, which has little patience.
            with closing(relay):
                await self._exchange(relay.client, server, line, swapper)
        else:
            # A swapper would hold back the end of a message that the server awaits an answer to.
            masking = None if endpoint == RUN else swapper
            await relay.forward(origin, request.method.decode(), target, headers, line, masking)

    def _credential(self, endpoint: str) -> Headers:
        if endpoint in (_EXCHANGE, _CATALOGUE):
            headers = auth_headers(self._route, self._variables)
            return [(name.encode(), value.encode()) for name, value in headers.items()]
        if endpoint not in _TAKE_THE_TOKEN:
            raise Refused(f"{endpoint} is not an endpoint that Cursor's token is lent to")
        if not self._token:
            raise Refused("the key has not been exchanged for a token yet", 401)
        return [(b"authorization", f"Bearer {self._token}".encode())]

    async def _exchange(
        self, client: ClientPeer, server: ServerPeer, line: Line, swapper: Swapper
    ) -> None:
        """Nothing of a reply that holds a token is passed on, as it may hold others."""
        async for data in client.body():
            await server.send(h11.Data(data))
        await server.send(h11.EndOfMessage())
        status = line["status"] = (await server.response()).status_code
        body = b""
        async for data in server.body():
            if len(body := body + data) > MAX_EXCHANGE_BYTES:
                raise Failed("Cursor's reply to the key is too long to be one")
        if status >= 300:
            said = " ".join(swapper.whole(body).decode(errors="replace").split())
            if status == 401:
                raise rejected_key(self._route, status, said[:MAX_MESSAGE_LENGTH])
            problem = f"Cursor answered the key with HTTP {status}: {said[:MAX_MESSAGE_LENGTH]}"
            raise Failed(problem) if status == 429 or status >= 500 else Refused(problem)
        token = dig(load(body), "accessToken")
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            raise Failed("Cursor's reply to the key has no access token")
        self._token = token
        reply = json.dumps({"accessToken": self._placeholder}).encode()
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(reply)))]
        head = h11.Response(status_code=200, headers=headers)
        await client.send(head, h11.Data(reply), h11.EndOfMessage())
