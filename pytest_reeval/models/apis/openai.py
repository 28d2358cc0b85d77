"""OpenAI's Chat Completions and Responses APIs, which many other servers speak too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pytest_reeval.models.apis.base import (
    MAX_OUTPUT_TOKENS,
    ApiFormat,
    Chat,
    ChatCall,
    Form,
    Json,
    Unusable,
    joined,
    merged,
    must_be_finished,
    parse_arguments,
    typed_text,
)
from pytest_reeval.models.apis.reader import ReplyReader, tier_of, usage_with_cache
from pytest_reeval.models.loose_json import count, dig, items
from pytest_reeval.spec.models import Route


class OpenAiReader(ReplyReader):
    """Chat Completions and Responses."""

    def _read(self, event: dict[str, Any]) -> None:
        response = event.get("response", event)
        self._note_model(dig(response, "model"))
        self.tier |= tier_of(response)
        if counts := dig(response, "usage"):
            self._count(counts)
        for choice in items(event, "choices"):
            self._read_choice(choice)
        is_done = event.get("type") == "response.output_item.done"
        for item in [event.get("item")] if is_done else items(event, "output"):
            self._note_tool_input(dig(item, "arguments"), dig(item, "input"))
        if searches := sum(dig(i, "type") == "web_search_call" for i in items(response, "output")):
            self.extras = {"web_searches": searches}
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            self.complete = self.over = True
        self.reached_limit |= dig(response, "incomplete_details", "reason") == "max_output_tokens"
        if event.get("type") == "response.failed":
            self._fail(dig(response, "error") or "the response failed")

    def _read_choice(self, choice: object) -> None:
        for call in items(dig(choice, "delta") or dig(choice, "message"), "tool_calls"):
            self._note_tool_input(dig(call, "function", "arguments"))
        self.reached_limit |= dig(choice, "finish_reason") == "length"
        if dig(choice, "finish_reason") == "error":
            native = dig(choice, "native_finish_reason") or "an error"
            self._fail(dig(choice, "error") or f"the reply ended in {native}")
        elif dig(choice, "finish_reason"):
            self.complete = True

    def _count(self, counts: object) -> None:
        for sent, written in (("prompt", "completion"), ("input", "output")):
            if dig(counts, f"{sent}_tokens") is not None:
                prompt = count(counts, f"{sent}_tokens")
                # Some compatible servers count reasoning only in the total.
                rest = count(counts, "total_tokens") - prompt
                self.usage = usage_with_cache(
                    prompt,
                    max(count(counts, f"{written}_tokens"), rest),
                    count(counts, f"{sent}_tokens_details", "cached_tokens"),
                    count(counts, f"{sent}_tokens_details", "cache_write_tokens"),
                    count(counts, f"{written}_tokens_details", "reasoning_tokens"),
                )
                return


class OpenAiChat(Chat):
    def request(self) -> tuple[str, Json]:
        body = {
            "model": self.model,
            "messages": [{"role": "system", "content": self.system}, *self.messages],
            "tools": [{"type": "function", "function": asdict(tool)} for tool in self.tools],
        }
        return "/v1/chat/completions", body

    def hear(self, reply: Json) -> tuple[str, list[ChatCall]]:
        self.messages.append(message := reply["choices"][0]["message"])
        calls = [
            ChatCall(c["id"], c["function"]["name"], parse_arguments(c["function"]["arguments"]))
            for c in message.get("tool_calls") or ()
        ]
        return message.get("content") or "", calls

    def answer(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        for call, output in results:
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


class OpenAiFormat(ApiFormat):
    endpoints = r"POST /v1/(chat/completions|responses)|(?P<free>GET /v1/models(/\w[\w.:-]*)*)"
    reader = OpenAiReader
    chat = OpenAiChat

    def form_request(self, form: Form, route: Route, options: Json) -> tuple[str, Json]:
        def image(data: str) -> Json:
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

        parts = form.parts(typed_text, image)
        body = {
            "model": route.model,
            _limit_key(route): MAX_OUTPUT_TOKENS,
            "messages": [
                {"role": "system", "content": form.system},
                {"role": "user", "content": parts if form.images else parts[0]["text"]},
            ],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "strict": True, "schema": form.schema},
            },
        }
        return "/v1/chat/completions", merged(body, options)

    def form_answer(self, reply: Json) -> str:
        match reply:
            case {"choices": [{"message": {"refusal": str(refusal)}}, *_]} if refusal:
                raise Unusable("is a refusal")
            case {"choices": [{"message": {"content": content}} as choice, *_]}:
                must_be_finished(choice.get("finish_reason"), "stop", "eos")
                return content if isinstance(content, str) else joined(content)
        return ""

    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        if "messages" not in request:
            return {"max_output_tokens": tokens}
        stated = [key for key in ("max_tokens", "max_completion_tokens") if request.get(key)]
        return dict.fromkeys(stated or [_limit_key(route)], tokens)


def _limit_key(route: Route) -> str:
    """OpenAI's reasoning models refuse the old name, and other servers do not all know the new."""
    is_openai = (route.provider, route.gateway) == ("openai", "direct")
    return "max_completion_tokens" if is_openai else "max_tokens"
