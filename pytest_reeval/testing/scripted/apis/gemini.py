"""Gemini's generateContent API."""

from __future__ import annotations

import json
from collections.abc import Iterator

from pytest_reeval.harness.reader import text_of
from pytest_reeval.testing.scripted.exchange import (
    USAGE,
    ConversationEntry,
    Json,
    Request,
    Response,
    Tool,
    halves,
    new_id,
)

SCHEMA_PATHS = ["generationConfig.responseJsonSchema", "generationConfig.responseSchema"]

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def entries(body: Json) -> Iterator[ConversationEntry]:
    system = body.get("systemInstruction") or body.get("system_instruction", {})
    yield ConversationEntry("system", text_of(system.get("parts")))
    for content in body["contents"]:
        for part in content["parts"]:
            match part:
                case {"functionCall": call}:
                    yield ConversationEntry("call", json.dumps(call.get("args", {})))
                case {"functionResponse": {"response": result}}:
                    yield ConversationEntry("result", json.dumps(result, ensure_ascii=False))
                case {"text": text} if not part.get("thought"):
                    is_model = content.get("role") == "model"
                    yield ConversationEntry("assistant" if is_model else "user", text)


def tools(body: Json) -> Iterator[Tool]:
    groups = body.get("tools") or []
    # Google takes a single item wherever it takes a list.
    for group in groups if isinstance(groups, list) else [groups]:
        for function in group.get("functionDeclarations", ()):
            spellings = ("parametersJsonSchema", "parameters_json_schema", "parameters")
            yield Tool(function["name"], next(filter(None, map(function.get, spellings)), {}))


def whole(request: Request, response: Response) -> Json:
    return _last_chunk(request, _parts(response, [response.text]))


def stream(request: Request, response: Response) -> Iterator[Json]:
    *first, last = _parts(response, halves(response.text)) or [{"text": ""}]
    yield from (_chunk(request, [part]) for part in first)
    yield _last_chunk(request, [last])


def error(status: int, message: str) -> Json:
    name = _STATUSES.get(status, "INTERNAL")
    return {"error": {"code": status, "message": message, "status": name}}


def _parts(response: Response, texts: list[str]) -> list[Json]:
    parts: list[Json] = []
    if response.reasoning:
        parts.append({"text": response.reasoning, "thought": True})
    parts += [{"text": text} for text in texts if text]
    for call in response.calls:
        parts.append({"functionCall": {"id": call.id, "name": call.tool.name, "args": call.input}})
    return parts


def _chunk(request: Request, parts: list[Json], **more: str) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **more}
    return {"candidates": [candidate], "modelVersion": request.model, "responseId": new_id("r")}


def _last_chunk(request: Request, parts: list[Json]) -> Json:
    usage = {
        "promptTokenCount": USAGE.input + USAGE.cache_read,
        "cachedContentTokenCount": USAGE.cache_read,
        "candidatesTokenCount": USAGE.output,
        "totalTokenCount": USAGE.total,
    }
    return {**_chunk(request, parts, finishReason="STOP"), "usageMetadata": usage}
