"""Sends a prompt to a model until it gives a usable answer or the retries run out."""

from __future__ import annotations

import asyncio
import json
import math
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host, Trace
from pytest_reeval.judge.parsing import answer_in_response
from pytest_reeval.judge.prompt import Images, JudgePrompt, abridged
from pytest_reeval.judge.screenshots import MAX_PER_SHEET, fit_images
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import JsonPrompt, UnusableReply
from pytest_reeval.models.calls import ModelCall
from pytest_reeval.models.loose_json import Json, merged
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.transport import MAX_RETRIES, ModelRequest, fetch
from pytest_reeval.network.connection import Connection
from pytest_reeval.network.connector import Connector
from pytest_reeval.spec.models import Route

REPLY_TIMEOUT_SECONDS = 180.0

MAX_QUOTED_CHARACTERS = 2000

CHARACTERS_PER_IMAGE = 10_000
"""About how many characters fill as much of a model's context as one screenshot does."""

REMINDER = "\n\nWrite the JSON object alone, in your own words, with nothing before or after it."

_TOO_MANY_IMAGES = re.compile(
    r"too many images|(number of|up to \d+|at most \d+|maximum( of)? \d+) image", re.IGNORECASE
)
_ABOUT_THE_SCHEMA = re.compile(
    r"output_(config|format)|response_?format|text\.format|json_?schema|structured[ _-]?output",
    re.IGNORECASE,
)

_without_structured_output: set[Route] = set()
"""The routes that refused a schema, and then answered from the one in the prompt's text."""


@dataclass(frozen=True)
class ModelReply:
    fields: Json
    served_model: str | None
    retries: int


async def consult(
    prompt: JudgePrompt,
    *,
    options: Mapping[str, Any] = {},
    route: Route,
    host: Host,
    meter: Meter,
    trace: Trace = lambda phase, message, raw=None: None,
) -> ModelReply:
    """Return the model's answer to a prompt.

    Raise `JUDGE_FAILED`, `LIMIT_EXCEEDED`, or an error that would stop any request to this model.
    """
    images = await asyncio.to_thread(fit_images, prompt.images) if prompt.images else {}
    fewest = math.ceil(len(images) / MAX_PER_SHEET)
    tries = unusable_replies = 0
    has_schema = route not in _without_structured_output
    with closing(Connection(Connector(host.variables))) as connection:
        while unusable_replies <= MAX_RETRIES:
            ending = REMINDER if unusable_replies else ""
            asked = await asyncio.to_thread(_json_prompt, prompt, images, ending)
            path, body = await asyncio.to_thread(_request_for, asked, route, options, has_schema)
            request = ModelRequest.of(route, path, body, host.variables)
            trace("judge", f"asking {route.model} ({len(body):,} bytes)")
            calls, content = await fetch(request, connection, meter, timeout=REPLY_TIMEOUT_SECONDS)
            call, text, tries = calls[-1], content.decode(errors="replace"), tries + len(calls)
            trace("judge", f"status {call.status or 'none'}", raw=text)
            if call.error:
                problem = call.error.message
                if len(images) > fewest and _wants_fewer_images(call, asked):
                    most = max(len(images) // 2, fewest)
                    images = await asyncio.to_thread(fit_images, prompt.images, most)
                    continue
                if has_schema and call.status in (400, 422) and _ABOUT_THE_SCHEMA.search(problem):
                    has_schema = False
                    continue
                if call.was_too_large:
                    raise prompt.too_large(f"what {route.model} can take ({problem})")
                break
            if not has_schema:
                _without_structured_output.add(route)
            try:
                fields = await asyncio.to_thread(answer_in_response, text, prompt, route.api)
                return ModelReply(fields, call.model, tries - 1)
            except UnusableReply as unusable:
                problem = f"the reply of {route.model} {unusable}: {_quoted(text)}"
                unusable_replies += 1
    after = f" after {tries} tries" if tries > 1 else ""
    raise ReevalError(Code.JUDGE_FAILED, f'no answer to "{prompt.question}"{after}: {problem}')


def _wants_fewer_images(call: ModelCall, asked: JsonPrompt) -> bool:
    """Return whether fewer images might get past this error. Only the provider knows its limit."""
    if call.error and _TOO_MANY_IMAGES.search(call.error.message):
        return True
    return call.was_too_large and len(asked.images) * CHARACTERS_PER_IMAGE > len(asked.message)


def _json_prompt(prompt: JudgePrompt, images: Images, ending: str) -> JsonPrompt:
    system, message = prompt.texts()
    return JsonPrompt(
        system=system,
        message=message + ending,
        images=images,
        schema=prompt.schema,
        question=prompt.question,
        evidence=prompt.shown,
    )


def _request_for(
    asked: JsonPrompt, route: Route, options: Mapping[str, Any], has_schema: bool
) -> tuple[str, bytes]:
    path, body = FORMATS[route.api].json_request(asked, route, dict(options))
    for name, *inner in () if has_schema else FORMATS[route.api].schema_fields:
        rest = merged(body.get(name), dict.fromkeys(inner)) if inner else None
        body = merged(body, {name: None}) | ({name: rest} if rest else {})
    return path, json.dumps(body, ensure_ascii=False).encode(errors="replace")


def _quoted(text: str) -> str:
    """Return a reply on one line, shortened and safe for a terminal."""
    line = abridged(" ".join(text.split()), MAX_QUOTED_CHARACTERS)
    return "".join(c if c.isprintable() else "\ufffd" for c in line)
