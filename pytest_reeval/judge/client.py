"""Send a prompt to a model, until it gives a usable answer or the retries run out."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pytest_reeval.judge.prompt import Prompt, abridged
from pytest_reeval.judge.wire import answer_in
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import Form, Json, Unusable
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.transport import MAX_RETRIES, ModelRequest, fetch
from pytest_reeval.network.connection import Connection
from pytest_reeval.network.connector import Connector
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.host import Host, Trace
from pytest_reeval.spec.models import Route

TIMEOUT = 180.0
"""Seconds for one reply."""

MAX_QUOTED_CHARACTERS = 2000


@dataclass(frozen=True)
class Reply:
    fields: Json
    served_model: str | None
    retries: int


async def consult(
    prompt: Prompt,
    *,
    options: Mapping[str, Any] = {},
    route: Route,
    host: Host,
    meter: Meter,
    trace: Trace = lambda phase, message, raw=None: None,
) -> Reply:
    """Raises `JUDGE_FAILED`, `LIMIT_EXCEEDED`, or what stops every request to the model."""
    path, body = await asyncio.to_thread(_request_for, prompt, route, options)
    request, tries = ModelRequest.of(route, path, body, host.variables), 0
    with closing(Connection(Connector(host.variables))) as connection:
        for _ in range(1 + MAX_RETRIES):
            trace("judge", f"asking {route.model} ({len(body):,} bytes)")
            calls, content = await fetch(request, connection, meter, timeout=TIMEOUT)
            call, text, tries = calls[-1], content.decode(errors="replace"), tries + len(calls)
            trace("judge", f"status {call.status or 'none'}", raw=text)
            if call.error:
                problem = call.error.message
                if call.reason == "context":
                    raise prompt.too_large(f"what {route.model} can take ({problem})")
                break
            try:
                return Reply(answer_in(text, prompt, route.api), call.model, tries - 1)
            except Unusable as unusable:
                problem = f"the reply of {route.model} {unusable}: {_quoted(text)}"
    after = f" after {tries} tries" if tries > 1 else ""
    raise ReevalError(Code.JUDGE_FAILED, f'no answer to "{prompt.question}"{after}: {problem}')


def _request_for(prompt: Prompt, route: Route, options: Mapping[str, Any]) -> tuple[str, bytes]:
    system, message = prompt.texts()
    form = Form(
        system=system,
        message=message,
        images=prompt.images,
        schema=prompt.schema,
        question=prompt.question,
        evidence=prompt.shown,
    )
    path, body = FORMATS[route.api].form_request(form, route, dict(options))
    return path, json.dumps(body, ensure_ascii=False).encode(errors="replace")


def _quoted(text: str) -> str:
    """On one line, and safe for a terminal."""
    line = abridged(" ".join(text.split()), MAX_QUOTED_CHARACTERS)
    return "".join(c if c.isprintable() else "\ufffd" for c in line)
