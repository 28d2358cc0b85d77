"""Send a request for a model that the user's server or cloud lacks to the declared model instead.

Agents ask for their maker's other models for subagents, titles and web pages, and a company's
gateway often has only a few aliases. The server is asked first, so that a model which it does have
is never replaced.
"""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.loose_json import load
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.prices import ALIASES
from pytest_reeval.models.transport import ModelRequest, Receiver
from pytest_reeval.network.connection import Head
from pytest_reeval.spec.models import Route

Send = Callable[[ModelRequest, Receiver], Awaitable[None]]

_REFUSALS = 400, 401, 403, 404, 422
_NO_SUCH_MODEL = re.compile(
    r"(invalid|unknown|unsupported|no such) model|model_not_found|not_found_error"
    r"|not allowed to access model|no (healthy )?deployments"
    r"|(models?|deployment)\b[^,;]{0,120}\b(not (be )?found|does not exist)",
    re.IGNORECASE,
)


class _NoSuchModel(Exception):
    """The server refused a request because it lacks the model, or does not offer it to this key."""


class SideModels:
    """Remembers which models a sandbox's servers lack, so that each is asked for only once."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._missing: set[Route] = set()

    async def send(
        self, declared: Route, request: ModelRequest, receiver: Receiver, send: Send
    ) -> None:
        """Send a request as it is, or else for the `declared` model."""
        # Claude Code takes "[1m]" for an option, and "sonnet" for whichever Sonnet is the newest.
        model, asked = declared.model.removesuffix("[1m]"), request.route
        is_short_name = model in ALIASES.get(declared.api, ())
        if not (declared.is_own_server or declared.cloud) or asked.model == model or is_short_name:
            return await send(request, receiver)
        if asked not in self._missing:
            try:
                return await _send_unless_missing(request, receiver, send)
            except _NoSuchModel:
                self._missing.add(asked)
                # The refusal cost nothing and the agent never sees it, so it is no one's failure.
                calls = self._meter.calls
                calls.remove(next(c for c in reversed(calls) if c.asked == asked.model and c.error))
        return await send(_for_model(request, model), receiver)


async def _send_unless_missing(request: ModelRequest, receiver: Receiver, send: Send) -> None:
    refusal: Head | None = None

    async def take_head(head: Head) -> None:
        nonlocal refusal
        if head.status_code in _REFUSALS:
            refusal = head
        else:
            await receiver.head(head)

    async def take_data(data: bytes) -> None:
        # A refusal is never streamed, so this is all of its body.
        if refusal:
            if _NO_SUCH_MODEL.search(data.decode(errors="replace")):
                raise _NoSuchModel
            await receiver.head(refusal)
        await receiver.data(data)

    try:
        await send(request, replace(receiver, head=take_head, data=take_data))
    except ReevalError as error:
        if error.code in (Code.MODEL_NOT_FOUND, Code.ACCESS_DENIED):
            raise _NoSuchModel from None
        # LiteLLM answers 401 or 403 to a good key that is limited to other models.
        if error.code is Code.KEY_REJECTED and _NO_SUCH_MODEL.search(error.message):
            raise _NoSuchModel from None
        raise


def _for_model(request: ModelRequest, model: str) -> ModelRequest:
    """Return the request with another model. Google's API has that in the path."""
    asked, route = request.route.model, replace(request.route, model=model)
    if route.api == "google":
        target = request.target.replace(f"/models/{asked}:", f"/models/{model}:", 1)
        return replace(request, route=route, target=target)
    body = json.dumps(load(request.body) | {"model": model}, separators=(",", ":"))
    return replace(request, route=route, body=body.encode())
