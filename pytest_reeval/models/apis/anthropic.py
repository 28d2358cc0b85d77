"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pytest_reeval.models.apis.base import (
    MAX_OUTPUT_TOKENS,
    ApiFormat,
    Chat,
    ChatCall,
    Form,
    Json,
    joined,
    merged,
    must_be_finished,
    typed_text,
)
from pytest_reeval.models.apis.reader import ReplyReader, tier_of
from pytest_reeval.models.loose_json import count, dig, items
from pytest_reeval.spec.models import Route
from pytest_reeval.spec.usage import Usage


class AnthropicReader(ReplyReader):
    def __init__(self, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._counts: dict[str, object] = {}

    def _read(self, event: dict[str, Any]) -> None:
        if event.get("type") == "message_stop":
            self.complete = self.over = True
        message = event.get("message") if event.get("type") == "message_start" else event
        self._note_model(dig(message, "model"))
        self.reached_limit |= dig(event.get("delta", event), "stop_reason") == "max_tokens"
        inputs = (dig(block, "input") for block in items(event, "content"))
        self._note_tool_input(dig(event, "delta", "partial_json"), *inputs)
        if not isinstance(update := dig(message, "usage"), dict) or not update:
            return
        # Later counts are running totals, and may leave out what has not changed.
        counts = self._counts = self._counts | {k: v for k, v in update.items() if v is not None}
        output = count(counts, "output_tokens")
        self.usage = Usage(
            input=count(counts, "input_tokens"),
            output=output,
            cache_read=count(counts, "cache_read_input_tokens"),
            cache_write=count(counts, "cache_creation_input_tokens"),
            reasoning=min(output, count(counts, "output_tokens_details", "thinking_tokens")),
        )
        for_an_hour = count(counts, "cache_creation", "ephemeral_1h_input_tokens")
        self.extras = {
            "cache_write_1h_tokens": min(for_an_hour, self.usage.cache_write),
            "web_searches": count(counts, "server_tool_use", "web_search_requests"),
        }
        self.tier = tier_of(counts)


class AnthropicChat(Chat):
    def request(self) -> tuple[str, Json]:
        body = {
            "model": self.model,
            "max_tokens": MAX_OUTPUT_TOKENS,
            "system": self.system,
            "messages": self.messages,
            "tools": [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in self.tools
            ],
        }
        return "/v1/messages", body

    def hear(self, reply: Json) -> tuple[str, list[ChatCall]]:
        if blocks := reply["content"]:
            self.messages.append({"role": "assistant", "content": blocks})
        calls = [
            ChatCall(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"
        ]
        return "".join(block["text"] for block in blocks if block["type"] == "text"), calls

    def answer(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": output}
            for call, output in results
        ]
        self.messages.append({"role": "user", "content": blocks})


class AnthropicFormat(ApiFormat):
    endpoints = r"POST /v1/messages(?P<free>/count_tokens)?"
    key_header = "x-api-key"
    # Later versions refuse a temperature, and not every proxy knows them.
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    reader = AnthropicReader
    chat = AnthropicChat

    def form_request(self, form: Form, route: Route, options: Json) -> tuple[str, Json]:
        def image(data: str) -> Json:
            source = {"type": "base64", "media_type": "image/png", "data": data}
            return {"type": "image", "source": source}

        parts = form.parts(typed_text, image)
        body = {
            "model": route.model,
            "max_tokens": MAX_OUTPUT_TOKENS,
            "system": form.system,
            "messages": [{"role": "user", "content": parts}],
            "output_config": {"format": {"type": "json_schema", "schema": form.schema}},
        }
        return "/v1/messages", merged(body, options)

    def form_answer(self, reply: Json) -> str:
        must_be_finished(reply.get("stop_reason"), "end_turn")
        return joined(reply.get("content"))

    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        return {"max_tokens": tokens}

    def thinking_budget(self, request: Json) -> int:
        return count(request, "thinking", "budget_tokens")
