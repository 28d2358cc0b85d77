"""Send a prompt through the meter, until the model gives a usable answer or the retries run out."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pytest_reeval.egress.meter import Meter, ModelCall
from pytest_reeval.egress.upstream import auth_headers, proxy_for, tls_context
from pytest_reeval.judge import retry
from pytest_reeval.judge.prompt import Prompt, abridged
from pytest_reeval.judge.wire import Json, Unusable, answer_in, request_for
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.host import Host, Trace
from pytest_reeval.spec.models import Route
from pytest_reeval.spec.values import show_seconds

if TYPE_CHECKING:
    import httpx

CONNECT_TIMEOUT = 5.0
TIMEOUT = 180.0
"""Seconds for one reply. No retry starts later than this after the first request."""

MAX_REPLY_BYTES = 4_000_000
MAX_QUOTED_CHARACTERS = 2000


@dataclass(frozen=True)
class Reply:
    fields: Json
    served_model: str | None
    retries: int


@dataclass
class _Exchange:
    call: ModelCall
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


async def consult(
    prompt: Prompt,
    *,
    options: Mapping[str, Any] = {},
    route: Route,
    host: Host,
    meter: Meter,
    trace: Trace = lambda phase, message, raw=None: None,
) -> Reply:
    """Raises `JUDGE_FAILED`, `KEY_REJECTED`, `LIMIT_EXCEEDED` or the meter's `BUDGET_SPENT`."""
    url, body = await asyncio.to_thread(request_for, prompt, route, options)
    deadline = time.monotonic() + TIMEOUT
    async with await asyncio.to_thread(_client, url, route, host.variables) as client:
        for retries in itertools.count():
            trace("judge", f"asking {route.model} ({len(body):,} bytes)")
            exchange = await _send(client, url, body, route, meter)
            call = exchange.call
            trace("judge", f"status {call.status or 'none'}", raw=exchange.text)
            if call.error:
                _raise_if_the_user_can_fix(call.error, exchange, prompt, route)
                problem = call.error.message
            else:
                try:
                    return Reply(answer_in(exchange.text, prompt, route.api), call.model, retries)
                except Unusable as unusable:
                    problem = f"the reply of {route.model} {unusable}: {_quoted(exchange.text)}"

            asked = retry.asked_wait(exchange.headers, datetime.now(UTC))
            wait = max(asked, retry.backoff(retries)) if call.error else 0
            too_late = time.monotonic() + wait > deadline
            if retries == retry.MAX_RETRIES or too_late or not retry.is_transient(call.status):
                break
            trace("judge", f"trying again in {show_seconds(wait)}: {problem}")
            await asyncio.sleep(wait)
    tries = f" after {retries + 1} tries" if retries else ""
    raise ReevalError(Code.JUDGE_FAILED, f'no answer to "{prompt.question}"{tries}: {problem}')


def _client(url: str, route: Route, variables: Mapping[str, str]) -> httpx.AsyncClient:
    """The first call blocks a while, on the import and the certificates."""
    import httpx

    headers = {"content-type": "application/json", **auth_headers(route, variables)}
    if route.api == "anthropic":
        # Later versions refuse a temperature, and not every proxy knows them.
        headers["anthropic-version"] = "2023-06-01"
    tls = tls_context(variables)
    via = proxy_for(url, variables)
    return httpx.AsyncClient(
        headers=headers,
        verify=tls,
        proxy=httpx.Proxy(via, ssl_context=tls if via.startswith("https:") else None)
        if via
        else None,
        timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT),
        trust_env=False,
    )


async def _send(
    client: httpx.AsyncClient, url: str, body: bytes, route: Route, meter: Meter
) -> _Exchange:
    import httpx

    async def note_sent(event: str, details: object) -> None:
        reading.sent |= event == "http11.send_request_body.complete"

    # The meter words these as the call's error.
    with contextlib.suppress(httpx.HTTPError, httpx.InvalidURL, OSError):
        async with meter.request(route, body) as reading:
            exchange = _Exchange(reading.call)
            request = client.stream("POST", url, content=body, extensions={"trace": note_sent})
            async with asyncio.timeout(TIMEOUT), request as response:
                exchange.headers = response.headers
                reading.begin(response.status_code, response.headers)
                async for data in response.aiter_bytes():
                    reading.feed(data)
                    exchange.body += data
                    if len(exchange.body) > MAX_REPLY_BYTES:
                        raise httpx.ReadError(f"it is over {MAX_REPLY_BYTES:,} bytes")
    return exchange


def _raise_if_the_user_can_fix(
    error: ReevalError, exchange: _Exchange, prompt: Prompt, route: Route
) -> None:
    if error.code is Code.KEY_REJECTED:
        raise error
    status = exchange.call.status
    is_about_size = status in (400, 422) and "max_tokens_exceeded" in exchange.text
    if status == 413 or exchange.call.reason == "context" or is_about_size:
        raise prompt.too_large(f"what {route.model} can take ({error.message})")


def _quoted(text: str) -> str:
    """On one line, and safe for a terminal."""
    line = abridged(" ".join(text.split()), MAX_QUOTED_CHARACTERS)
    return "".join(c if c.isprintable() else "\ufffd" for c in line)
