"""OpenAI's Responses API."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator

from pytest_reeval.harness.reader import text_of
from pytest_reeval.testing.scripted.apis import chat
from pytest_reeval.testing.scripted.exchange import (
    USAGE,
    Call,
    ConversationEntry,
    Json,
    Request,
    Response,
    Tool,
    halves,
    new_id,
)

SCHEMA_PATHS = ["text.format.schema"]

error = chat.error


def entries(body: Json) -> Iterator[ConversationEntry]:
    yield ConversationEntry("system", body.get("instructions") or "")
    for item in _input(body):
        match item:
            case {"type": "tool_search_call", "arguments": arguments}:
                yield ConversationEntry("call", json.dumps(arguments))
            case {"type": "function_call" | "custom_tool_call"}:
                yield ConversationEntry("call", item.get("arguments") or item.get("input", ""))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                yield ConversationEntry("result", text_of(output))
            case {"type": "agent_message", "content": [*_, {"encrypted_content": task}]}:
                yield ConversationEntry("user", task)
            case {"role": role, "content": content}:
                yield ConversationEntry(chat.ROLES[role], text_of(content))


def tools(body: Json) -> Iterator[Tool]:
    match body:
        case {"tool_choice": {"name": _}}:
            return  # Grok Build asks for a title this way, which is not a step of the script.
    for holder in (body, *_input(body)):
        yield from _tools_in(holder)


def whole(request: Request, response: Response) -> Json:
    output: list[Json] = []
    if response.reasoning:
        summary = [{"type": "summary_text", "text": response.reasoning}]
        output.append({"type": "reasoning", "id": new_id("rs"), "summary": summary})
    if response.text:
        content = [{"type": "output_text", "text": response.text, "annotations": []}]
        message = {"role": "assistant", "status": "completed", "content": content}
        output.append({"type": "message", "id": new_id("msg"), **message})
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "completed",
        "output": [*output, *map(_call_item, response.calls)],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": USAGE.input + USAGE.cache_read,
            "input_tokens_details": {
                "cached_tokens": USAGE.cache_read,
                "cache_write_tokens": USAGE.cache_write,
            },
            "output_tokens": USAGE.output,
            "output_tokens_details": {"reasoning_tokens": USAGE.reasoning},
            "total_tokens": USAGE.total,
        },
    }


def stream(request: Request, response: Response) -> Iterator[Json]:
    for number, (kind, fields) in enumerate(_events(whole(request, response))):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _input(body: Json) -> list[Json]:
    given = body["input"]
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _tools_in(holder: Json, namespace: str | None = None) -> Iterator[Tool]:
    for tool in holder.get("tools") or ():
        match tool["type"]:
            case "function" | "tool_search" as kind:
                yield Tool(tool.get("name", kind), tool.get("parameters") or {}, namespace)
            case "custom":
                yield Tool(tool["name"], None, namespace)
            case "namespace":
                yield from _tools_in(tool, tool["name"])


def _call_item(call: Call) -> Json:
    item: Json = {"call_id": call.id, "status": "completed"}
    if call.tool.name == "tool_search":
        search = {"execution": "client", "arguments": call.input}
        return {"type": "tool_search_call", "id": new_id("tsc"), **search, **item}
    item["name"] = call.tool.name
    if call.tool.namespace:
        item["namespace"] = call.tool.namespace
    if call.tool.schema is None:
        return {"type": "custom_tool_call", "id": new_id("ctc"), "input": call.arguments, **item}
    return {"type": "function_call", "id": new_id("fc"), "arguments": call.arguments, **item}


def _events(done: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": {**done, "status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(done["output"]):
        growing = item.keys() & {"summary", "content", "arguments", "input"}
        empty = {key: type(item[key])() for key in growing}
        yield "output_item.added", {"output_index": index, "item": {**item, **empty}}
        for kind, fields in _item_events(item):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": done}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    match item:
        case {"summary": [part]}:
            yield from _part("reasoning_summary_part", "reasoning_summary_text", "summary", part)
        case {"content": [part]}:
            yield from _part("content_part", "output_text", "content", part, logprobs=[])
        case {"arguments": text, "name": name}:
            yield from (("function_call_arguments.delta", {"delta": p}) for p in halves(text))
            yield "function_call_arguments.done", {"arguments": text, "name": name}
        case {"input": text}:
            yield from (("custom_tool_call_input.delta", {"delta": p}) for p in halves(text))
            yield "custom_tool_call_input.done", {"input": text}


def _part(
    part_kind: str, text_kind: str, within: str, part: Json, **more: object
) -> Iterator[tuple[str, Json]]:
    place = {f"{within}_index": 0}
    yield f"{part_kind}.added", {**place, "part": {**part, "text": ""}}
    for piece in halves(part["text"]):
        yield f"{text_kind}.delta", {**place, "delta": piece, **more}
    yield f"{text_kind}.done", {**place, "text": part["text"], **more}
    yield f"{part_kind}.done", {**place, "part": part}
