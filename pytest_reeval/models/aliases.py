"""Ask a server which model one of its aliases stands for, so that a cap in dollars can hold."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from contextlib import closing

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.responses import ResponsesChat
from pytest_reeval.models.loose_json import merged
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.prices import learn_alias, real_model
from pytest_reeval.models.transport import ModelRequest, fetch
from pytest_reeval.network.connection import Connection
from pytest_reeval.network.connector import Connector
from pytest_reeval.spec.models import Route

OUTPUT_TOKENS = 16
"""The Responses API takes no lower limit."""

TIMEOUT_SECONDS = 60


async def resolve_alias(route: Route, host: Host, meter: Meter) -> str:
    """Return the model that a route's name stands for, which from now on gives it its price.

    The whole run makes one short request for this. Raise the provider's error if it fails or
    rejects the key, and `OVER_BUDGET` if it shows no model that has a price.
    """

    async def ask() -> str:
        problem = "its server names no model that has one"
        with closing(Connection(Connector(host.variables))) as connection:
            for request in _short_requests(route, host):
                calls, _ = await fetch(request, connection, meter, timeout=TIMEOUT_SECONDS)
                if (name := real_model(route)) != route.model:
                    return name
                if not (error := calls[-1].error):
                    break
                if calls[-1].reason in ("outage", "busy"):
                    raise error
                problem = f"its server could not be asked what it is: {error.message.rstrip('.')}"
        raise ReevalError(
            Code.OVER_BUDGET,
            f"{route.model} has no known price, and {problem}. The budget or a check of cost needs "
            "one. State it in the config, in dollars per million tokens: "
            f'prices: {{"{route.model}": {{input: 3, output: 15}}}}',
        )

    name = await host.once(f"alias {route.base_url} {route.model}", ask)
    await asyncio.to_thread(learn_alias, route, name)
    return name


def _short_requests(route: Route, host: Host) -> Iterator[ModelRequest]:
    """Yield a request in each of the API's formats, since a server for Codex may have only one."""
    api = FORMATS[route.api]
    for chat_type in (api.chat, ResponsesChat) if route.api == "openai" else (api.chat,):
        chat = chat_type(route.model, "Be brief.", ())
        chat.add_prompt("Say OK.")
        path, body = chat.request()
        body = merged(body, api.output_limit(body, route, OUTPUT_TOKENS))
        body.pop("tools")
        yield ModelRequest.of(route, path, json.dumps(body).encode(), host.variables)
