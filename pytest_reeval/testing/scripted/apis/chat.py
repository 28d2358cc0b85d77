"""OpenAI's Chat Completions API."""

from __future__ import annotations

import time
from collections.abc import Iterator

from pytest_reeval.harness.reader import text_of
from pytest_reeval.testing.scripted.exchange import (
    USAGE,
    ConversationEntry,
    Json,
    Request,
    Response,
    Role,
    Tool,
    halves,
    new_id,
)

SCHEMA_PATHS = ["response_format.json_schema.schema"]

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "result",
}


def entries(body: Json) -> Iterator[ConversationEntry]:
    for message in body["messages"]:
        yield ConversationEntry(ROLES[message["role"]], text_of(message.get("content")))
        for call in message.get("tool_calls") or ():
            yield ConversationEntry("call", call["function"]["arguments"])


def tools(body: Json) -> Iterator[Tool]:
    for tool in body.get("tools") or ():
        if function := tool.get("function"):
            yield Tool(function["name"], function.get("parameters", {}))


def whole(request: Request, response: Response) -> Json:
    message: Json = {"role": "assistant", "content": response.text or None}
    if response.reasoning:
        # OpenAI does not show its reasoning, but compatible servers put theirs in this field.
        message["reasoning_content"] = response.reasoning
    if response.calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.tool.name, "arguments": call.arguments},
            }
            for call in response.calls
        ]
    finish_reason = "tool_calls" if response.calls else "stop"
    return {
        "id": new_id("chatcmpl"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": USAGE.input + USAGE.cache_read,
            "prompt_tokens_details": {"cached_tokens": USAGE.cache_read},
            "completion_tokens": USAGE.output,
            "total_tokens": USAGE.total,
        },
    }


def stream(request: Request, response: Response) -> Iterator[Json | str]:
    completion = whole(request, response)
    (choice,), usage = completion.pop("choices"), completion.pop("usage")
    head = {**completion, "object": "chat.completion.chunk"}

    def chunk(delta: Json, finish_reason: str | None = None) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield chunk({"role": "assistant"})
    yield from (chunk({"reasoning_content": piece}) for piece in halves(response.reasoning))
    yield from (chunk({"content": piece}) for piece in halves(response.text))
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        begun = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        yield chunk({"tool_calls": [begun]})
        for piece in halves(call["function"]["arguments"]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, choice["finish_reason"])
    if (request.body.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": usage}
    yield "[DONE]"


def error(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
