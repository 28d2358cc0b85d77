"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.apis.base import ApiFormat, JsonPrompt, check_finished, joined_text
from pytest_reeval.models.apis.chat import Chat, ChatCall
from pytest_reeval.models.apis.reader import Charge, ReplyReader, tier_of
from pytest_reeval.models.loose_json import Json, count, dig, items, merged
from pytest_reeval.spec.models import Route

_AT_A_LIMIT = ("max_tokens", "model_context_window_exceeded")
_OF_ANOTHER_MODEL = ("advisor_message", "fallback_message")

_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
"""A refusal in one of these categories is not billed, if it comes before any output."""


class AnthropicReader(ReplyReader):
    def __init__(self, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._counts: dict[str, object] = {}
        self._refusals: list[object] = []
        """The category of each refusal that led to a fallback, then of one that ended the reply."""

    @property
    def charges(self) -> list[Charge]:
        """A charge for each iteration, as its price depends on its model and its prompt's size."""
        iterations = self._iterations
        others = [dig(i, "model") for i in iterations if dig(i, "type") in _OF_ANOTHER_MODEL]
        has_fallen_back = any(dig(i, "type") == "fallback_message" for i in iterations)
        # Refusals can be paired with iterations only if no model refused after it had written.
        silent = [i for i in iterations if not count(i, "output_tokens")]
        can_pair = len(silent) == len(self._refusals)
        refusals = zip(silent, self._refusals, strict=True) if can_pair else ()
        free = [id(iteration) for iteration, category in refusals if category in _FREE_REFUSALS]

        searches = count(self._counts, "server_tool_use", "web_search_requests")
        charges = [Charge(Usage(), self.model, {"web_searches": searches})] if searches else []
        for iteration in iterations:
            usage, named = _usage(iteration), dig(iteration, "model")
            named = named if isinstance(named, str) else None
            for_an_hour = count(iteration, "cache_creation", "ephemeral_1h_input_tokens")
            extras = {"cache_write_1h_tokens": min(for_an_hour, usage.cache_write)}
            model = named or (None if has_fallen_back else self.model)
            if id(iteration) not in free:
                charges.append(Charge(usage, model, extras, bool(named and named in others)))
        return charges

    @property
    def _iterations(self) -> list[Any]:
        """The counts of each step. The totals leave out compaction, advisors and refusals."""
        return items(self._counts, "iterations") or [self._counts]

    def _read(self, event: dict[str, Any]) -> None:
        if event.get("type") == "message_stop":
            self.complete = self.has_ended = True
        message = event.get("message") if event.get("type") == "message_start" else event
        self._note_model(dig(message, "model"))
        for block in (*items(event, "content"), event.get("content_block")):
            if dig(block, "type") == "fallback":
                self._refusals.append(dig(block, "trigger", "category"))
        ending = event.get("delta", event)
        self.reached_limit |= dig(ending, "stop_reason") in _AT_A_LIMIT
        if dig(ending, "stop_reason") == "refusal":
            self._refusals.append(dig(ending, "stop_details", "category"))
        inputs = (dig(block, "input") for block in items(event, "content"))
        self._note_tool_input(dig(event, "delta", "partial_json"), *inputs)
        if isinstance(update := dig(message, "usage"), dict) and update:
            self._count(update)

    def _count(self, update: dict[str, object]) -> None:
        # Later counts are running totals, and may leave out what has not changed.
        self._counts |= {key: value for key, value in update.items() if value is not None}
        total = sum(map(_usage, self._iterations), Usage())
        self.usage = replace(total, reasoning=min(total.output, _usage(self._counts).reasoning))
        self.tier = tier_of(self._counts)
        for iteration in self._iterations:
            # A stream starts under the name of the model that was asked for.
            if dig(iteration, "type") == "fallback_message":
                self._note_model(dig(iteration, "model"))


def _usage(counts: object) -> Usage:
    output = count(counts, "output_tokens")
    return Usage(
        input=count(counts, "input_tokens"),
        output=output,
        cache_read=count(counts, "cache_read_input_tokens"),
        cache_write=count(counts, "cache_creation_input_tokens"),
        reasoning=min(output, count(counts, "output_tokens_details", "thinking_tokens")),
    )


class AnthropicChat(Chat):
    _limits: tuple[int, ...] = (8192, 32_000, 64_000)
    """The output limits to try. The API requires one, and refuses one above the model's own."""

    def raise_limit(self) -> bool:
        if len(self._limits) == 1:
            return False
        self._limits = self._limits[1:]
        return True

    def request(self) -> tuple[str, Json]:
        body = {
            "model": self.model,
            "max_tokens": self._limits[0],
            "system": self.system,
            "messages": self.messages,
            "tools": [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in self.tools
            ],
        }
        return "/v1/messages", body

    def add_reply(self, reply: Json) -> tuple[str, list[ChatCall]]:
        if blocks := reply["content"]:
            self.messages.append({"role": "assistant", "content": blocks})
        calls = [
            ChatCall(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"
        ]
        return "".join(block["text"] for block in blocks if block["type"] == "text"), calls

    def add_results(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": output}
            for call, output in results
        ]
        self.messages.append({"role": "user", "content": blocks})


class AnthropicFormat(ApiFormat):
    endpoints = r"POST /v1/messages(?P<free>/count_tokens)?"
    key_header = "x-api-key"
    # Later versions of the API refuse a temperature, and not every proxy knows them.
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    schema_fields = (("output_config", "format"),)
    reader = AnthropicReader
    chat = AnthropicChat

    def json_request(self, prompt: JsonPrompt, route: Route, options: Json) -> tuple[str, Json]:
        def image(data: str) -> Json:
            source = {"type": "base64", "media_type": "image/png", "data": data}
            return {"type": "image", "source": source}

        parts = prompt.parts(image)
        body = {
            "model": route.model,
            "max_tokens": prompt.max_tokens,
            "system": prompt.system,
            "messages": [{"role": "user", "content": parts}],
            "output_config": {"format": {"type": "json_schema", "schema": prompt.schema}},
        }
        return "/v1/messages", merged(body, options)

    def json_answer(self, reply: Json) -> str:
        check_finished(reply.get("stop_reason"))
        return joined_text(reply.get("content"))

    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        fallbacks = [
            each | {"max_tokens": tokens} if count(each, "max_tokens") > tokens else each
            for each in items(request, "fallbacks")
        ]
        own = min(tokens, count(request, "max_tokens") or tokens)
        return {"max_tokens": own} | ({"fallbacks": fallbacks} if fallbacks else {})

    def thinking_budget(self, request: Json) -> int:
        return count(request, "thinking", "budget_tokens")
