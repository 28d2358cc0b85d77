"""Log in to Cursor's service on behalf of a sandbox.

The service exchanges the API key for a token, and takes that token from then on. The token could
create new keys, so it stays on the host too, and is sent only to the endpoints that a run needs.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import h11

from pytest_reeval.egress.log import ActiveRequest
from pytest_reeval.egress.relay import Relay
from pytest_reeval.models.apis.reader import MAX_MESSAGE_LENGTH
from pytest_reeval.models.keys import auth_headers, rejected_key, with_custom_headers
from pytest_reeval.models.loose_json import dig, load
from pytest_reeval.models.routing import PROVIDERS
from pytest_reeval.network.peers import Failed, Headers, Refused, end_to_end, without
from pytest_reeval.network.swap import Swapper, masks
from pytest_reeval.spec.models import Route

MAX_EXCHANGE_BYTES = 64 * 1024
EXCHANGE_SECONDS = 60

RUN = "POST /agent.v1.AgentService/RunSSE"
_EXCHANGE = "POST /auth/exchange_user_api_key"
_CATALOGUE = "GET /v1/models"
_CATALOGUE_URL = "https://api.cursor.com"

# The SDK calls two more endpoints, and works without them. TrackEvents is its telemetry, and
# GetServerConfig may switch it to HTTP/2, which the egress proxy does not support.
_TOKEN_ENDPOINTS = (
    RUN,
    "POST /aiserver.v1.BidiService/BidiAppend",
    "POST /aiserver.v1.AnalyticsService/BootstrapStatsig",
    "POST /aiserver.v1.DashboardService/GetUserPrivacyMode",
    "POST /aiserver.v1.DashboardService/GetTeamAdminSettingsOrEmptyIfNotInTeam",
    "POST /aiserver.v1.DashboardService/GetTeamReposOrEmptyIfNotInTeam",
)


def route_for(route: Route, endpoint: str) -> Route:
    """Return an endpoint's route. The model list has its own host, unless `base_url` is set."""
    is_apart = endpoint == _CATALOGUE and route.base_url == PROVIDERS["cursor"].base_url
    return replace(route, base_url=_CATALOGUE_URL) if is_apart else route


class CursorLogin:
    """Holds Cursor's token. The sandbox sees one placeholder for both the key and the token."""

    def __init__(
        self,
        route: Route,
        placeholder: str,
        variables: Mapping[str, str],
        key_masks: Mapping[bytes, bytes],
    ) -> None:
        self._key_masks = key_masks
        self._route = route
        self._placeholder = placeholder
        self._variables = variables
        self._token = ""

    async def answer(
        self, relay: Relay, request: h11.Request, endpoint: str, logged: ActiveRequest
    ) -> None:
        headers = without(end_to_end(request), b"authorization") + self._credential(endpoint)
        headers = with_custom_headers(headers, self._route, self._variables)
        logged.line["substituted"] = [self._route.key_variable]
        swapper = Swapper({**self._key_masks, **masks(self._token, self._placeholder)})
        if endpoint == _EXCHANGE:
            # The connection has a short timeout, so it is closed before a run can reuse it.
            with closing(relay):
                await self._exchange(relay, logged, headers, swapper)
        else:
            # A run's replies are not masked. The swapper could hold back the end of a message
            # while the server waits for the answer to it.
            await relay.forward(logged, headers, None if endpoint == RUN else swapper)

    def _credential(self, endpoint: str) -> Headers:
        if endpoint in (_EXCHANGE, _CATALOGUE):
            return auth_headers(self._route, self._variables)
        if endpoint not in _TOKEN_ENDPOINTS:
            raise Refused(f"{endpoint} is not an endpoint that Cursor's token may be used for")
        if not self._token:
            raise Refused("the key has not been exchanged for a token yet", 401)
        return [(b"authorization", f"Bearer {self._token}".encode())]

    async def _exchange(
        self, relay: Relay, logged: ActiveRequest, headers: Headers, swapper: Swapper
    ) -> None:
        """Exchange the key for a token, and answer the client with the placeholder.

        Nothing of Cursor's own reply is passed on, because it may hold other tokens.
        """
        method, origin, target, line = logged
        server = await relay.outgoing.to(origin, EXCHANGE_SECONDS)
        await server.send(relay.outgoing.head(origin, method, target, headers, plain_reply=True))
        async for data in relay.client.body():
            await server.send(h11.Data(data))
        await server.send(h11.EndOfMessage())
        status = line["status"] = (await server.response()).status_code
        body = b""
        async for data in server.body():
            body += data
            if len(body) > MAX_EXCHANGE_BYTES:
                raise Failed("Cursor's reply to the key is too long to be one")
        if status >= 300:
            text = swapper.whole(body).decode(errors="replace")
            said = " ".join(text.split())[:MAX_MESSAGE_LENGTH]
            if status == 401:
                raise rejected_key(self._route, status, said)
            problem = f"Cursor answered the key with HTTP {status}: {said}"
            raise Failed(problem) if status == 429 or status >= 500 else Refused(problem)
        token = dig(load(body), "accessToken")
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            raise Failed("Cursor's reply to the key has no access token")
        self._token = token
        reply = json.dumps({"accessToken": self._placeholder}).encode()
        framing = [("Content-Type", "application/json"), ("Content-Length", str(len(reply)))]
        head = h11.Response(status_code=200, headers=framing)
        await relay.client.send(head, h11.Data(reply), h11.EndOfMessage())
