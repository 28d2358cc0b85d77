"""Find out, without spending anything, whether a cloud will serve a model."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.responses import needs_responses
from pytest_reeval.models.clouds.base import encode
from pytest_reeval.models.clouds.credentials import TIMEOUT_SECONDS
from pytest_reeval.models.clouds.errors import cloud_error
from pytest_reeval.models.clouds.routes import adapter_for, check_setup
from pytest_reeval.models.prices import full_name
from pytest_reeval.models.transport import ModelRequest, Receiver, forward_unmetered
from pytest_reeval.network.connection import Connection, Head
from pytest_reeval.network.connector import Connector
from pytest_reeval.network.peers import Failed
from pytest_reeval.spec.models import Route

REPLY_SECONDS = 10


async def check_cloud(route: Route, variables: Mapping[str, str]) -> None:
    """Raise if there are no credentials, or the cloud refuses them or lacks the model.

    The request has no prompt, so a cloud that finds nothing else wrong refuses it as malformed. Any
    failure that may pass is left for the attempts to retry.
    """
    check_setup(route, variables)
    route = replace(route, model=full_name(route))
    body = encode({} if route.api == "google" else {"model": route.model})
    request = ModelRequest.of(route, _path(route), body, variables)
    reader, statuses = FORMATS[route.api].reader(streamed=False), []

    async def head(head: Head) -> None:
        statuses.append(head.status_code)

    async def data(chunk: bytes) -> None:
        reader.feed(chunk)

    try:
        with closing(Connection(Connector(variables))) as connection:
            async with asyncio.timeout(TIMEOUT_SECONDS + REPLY_SECONDS):
                await forward_unmetered(request, connection, Receiver(head, data), REPLY_SECONDS)
    except (Failed, TimeoutError) as failure:
        if "does not resolve" in str(failure):
            place = adapter_for(request.route.cloud).place
            message = f"{failure}. Check the network, and that the models are {place}."
            raise ReevalError(Code.MODEL_NOT_FOUND, message) from None
        return
    reader.end()
    if refusal := cloud_error(request.route, statuses[0], reader.error or reader.text):
        raise refusal


def _path(route: Route) -> str:
    if route.api == "google":
        return f"/v1beta/models/{route.model}:generateContent"
    if route.api == "anthropic":
        return "/v1/messages"
    return "/v1/responses" if needs_responses(route) else "/v1/chat/completions"
