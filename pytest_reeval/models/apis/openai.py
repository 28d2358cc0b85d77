"""OpenAI's Chat Completions and Responses APIs, which many other servers speak too."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.apis.base import (
    ApiFormat,
    JsonPrompt,
    UnusableReply,
    check_finished,
    joined_text,
)
from pytest_reeval.models.apis.chat import Chat, ChatCall
from pytest_reeval.models.apis.reader import Charge, ReplyReader, tier_of, usage_with_cache
from pytest_reeval.models.apis.responses import lacks_chat_completions
from pytest_reeval.models.loose_json import Json, count, dig, items, merged
from pytest_reeval.models.routing import maker_of
from pytest_reeval.spec.models import Route

_CACHED = ("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens")
"""The fields in which Moonshot, Mistral and DeepSeek count the cached part of a prompt."""

_IMAGE_MODEL = "gpt-image-1"
"""The model that the image tool uses, unless the request names another."""

_TOKENS_PER_IMAGE = {"low": 272, "medium": 1056, "high": 4160}
"""The tokens of a 1024 by 1024 image by quality, for a reply that does not count them."""


class OpenAiReader(ReplyReader):
    """Reads the replies of both Chat Completions and Responses."""

    def __init__(self, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._images: list[Charge] = []

    @property
    def charges(self) -> list[Charge]:
        return super().charges + self._images

    def _read(self, event: dict[str, Any]) -> None:
        response = event.get("response", event)
        self._note_model(dig(response, "model"))
        self.tier |= tier_of(response)
        if counts := dig(response, "usage") or dig(event, "x_groq", "usage"):
            self._count(counts)
            self._count_tools(response)
            # OpenRouter reports the final usage even of a reply that fails.
            self.complete |= bool(event.get("error"))
        elif isinstance(event.get("output"), str) or "encrypted_output" in event:
            # The search that Codex calls counts no tokens, and is charged by the call.
            self.usage, self.extras, self.complete = Usage(), {"web_searches": 1}, True
        for choice in items(event, "choices"):
            self._read_choice(choice)
        is_done = event.get("type") == "response.output_item.done"
        for item in [event.get("item")] if is_done else items(event, "output"):
            self._note_tool_input(dig(item, "arguments"), dig(item, "input"))
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            self.complete = self.has_ended = True
        why = dig(response, "incomplete_details", "reason")
        if why or dig(response, "status") == "incomplete":
            # Other servers have other words for reaching the limit, or give no reason.
            self.reached_limit |= why in ("max_output_tokens", "max_tokens", "length", None)
        if event.get("type") == "response.failed":
            self._fail(dig(response, "error") or "the response failed")

    def _read_choice(self, choice: object) -> None:
        for call in items(dig(choice, "delta") or dig(choice, "message"), "tool_calls"):
            self._note_tool_input(dig(call, "function", "arguments"))
        self.reached_limit |= dig(choice, "finish_reason") in ("length", "model_length")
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
                details = dig(counts, f"{sent}_tokens_details")
                self.usage = usage = usage_with_cache(
                    prompt,
                    max(count(counts, f"{written}_tokens"), rest),
                    count(details, "cached_tokens") or max(count(counts, key) for key in _CACHED),
                    count(details, "cache_write_tokens")
                    or count(counts, "cache_creation_input_tokens"),
                    count(counts, f"{written}_tokens_details", "reasoning_tokens"),
                )
                audio, out = count(details, "audio_tokens"), f"{written}_tokens_details"
                self.extras = {
                    "input_audio_tokens": audio,
                    "cache_audio_read_tokens": max(0, audio + usage.cache_read - prompt),
                    "output_audio_tokens": count(counts, out, "audio_tokens"),
                    "output_image_tokens": count(counts, out, "image_tokens"),
                }
                return

    def _count_tools(self, response: object) -> None:
        """Count the calls of the paid tools that run on the provider's side."""

        def calls(tool: str) -> list[object]:
            return [i for i in items(response, "output") if dig(i, "type") == f"{tool}_call"]

        stated = dig(response, "tool_usage")
        # Opening a page, or looking in one, is free.
        actions = [dig(call, "action", "type") for call in calls("web_search")]
        searches = count(stated, "web_search", "num_requests")
        self.extras["web_searches"] = searches or sum(a in ("search", None) for a in actions)
        self.extras["storage_searches"] = len(calls("file_search"))
        estimate = sum(map(_image_tokens, calls("image_generation")))
        if image_tokens := count(stated, "image_gen", "output_tokens") or estimate:
            tools = [t for t in items(response, "tools") if dig(t, "type") == "image_generation"]
            model = str(next((dig(tool, "model") for tool in tools), None) or _IMAGE_MODEL)
            usage = Usage(input=count(stated, "image_gen", "input_tokens"), output=image_tokens)
            input_images = count(stated, "image_gen", "input_tokens_details", "image_tokens")
            extras = {"input_image_tokens": input_images, "output_image_tokens": image_tokens}
            self._images = [Charge(usage, model, extras, is_another_model=True)]


def _image_tokens(call: object) -> int:
    size = re.fullmatch(r"(\d{1,5})x(\d{1,5})", str(dig(call, "size")))
    squares = int(size[1]) * int(size[2]) / 1024**2 if size else 1
    return int(_TOKENS_PER_IMAGE.get(str(dig(call, "quality")), 0) * squares)


class OpenAiChat(Chat):
    def request(self) -> tuple[str, Json]:
        body = {
            "model": self.model,
            "messages": [{"role": "system", "content": self.system}, *self.messages],
            "tools": [{"type": "function", "function": asdict(tool)} for tool in self.tools],
        }
        return "/v1/chat/completions", body

    def add_reply(self, reply: Json) -> tuple[str, list[ChatCall]]:
        message = reply["choices"][0]["message"]
        self.messages.append(message)
        calls = [
            ChatCall.parse(call["id"], call["function"]["name"], dig(call, "function", "arguments"))
            for call in message.get("tool_calls") or ()
        ]
        return message.get("content") or "", calls

    def add_results(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        for call, output in results:
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


class OpenAiFormat(ApiFormat):
    endpoints = (
        r"POST /v1/(chat/completions|responses(/compact)?|alpha/search)"
        r"|(?P<free>GET /v1/models(/\w[\w.:-]*)*)"
    )
    fixed_limit_paths = ("/responses/compact", "/alpha/search")
    schema_fields = (("response_format",), ("text", "format"))
    reader = OpenAiReader
    chat = OpenAiChat

    def json_request(self, prompt: JsonPrompt, route: Route, options: Json) -> tuple[str, Json]:
        if lacks_chat_completions(route):
            return "/v1/responses", _responses_request(prompt, route, options)

        def image(data: str) -> Json:
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

        parts = prompt.parts(image)
        body = {
            "model": route.model,
            _limit_key(route): prompt.max_tokens,
            "messages": [
                {"role": "system", "content": prompt.system},
                {"role": "user", "content": parts if prompt.images else parts[0]["text"]},
            ],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "strict": True, "schema": prompt.schema},
            },
        }
        return "/v1/chat/completions", merged(body, options)

    def json_answer(self, reply: Json) -> str:
        match reply:
            case {"choices": [{"message": {"refusal": str(refusal)}}, *_]} if refusal:
                raise UnusableReply("is a refusal")
            case {"choices": [{"message": {"content": content}} as choice, *_]}:
                check_finished(choice.get("finish_reason"))
                return content if isinstance(content, str) else joined_text(content)
            case {"output": list(output)}:
                said = [
                    part for item in output if _is_final(item) for part in items(item, "content")
                ]
                if any(dig(part, "refusal") for part in said):
                    raise UnusableReply("is a refusal")
                check_finished(dig(reply, "incomplete_details", "reason") or reply.get("status"))
                return joined_text(said)
        return ""

    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        if "messages" not in request:
            return {"max_output_tokens": tokens}
        stated = [key for key in ("max_tokens", "max_completion_tokens") if request.get(key)]
        return dict.fromkeys(stated or [_limit_key(route)], tokens)


def _responses_request(prompt: JsonPrompt, route: Route, options: Json) -> Json:
    parts = prompt.parts(
        image=lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        text=lambda text: {"type": "input_text", "text": text},
    )
    schema = {"type": "json_schema", "name": "answer", "strict": True, "schema": prompt.schema}
    body = {
        "model": route.model,
        "max_output_tokens": prompt.max_tokens,
        "instructions": prompt.system,
        "input": [{"role": "user", "content": parts}],
        "text": {"format": schema},
        "store": False,
    }
    return merged(body, options)


def _is_final(item: object) -> bool:
    return bool(dig(item, "type") == "message" and dig(item, "phase") != "commentary")


def _limit_key(route: Route) -> str:
    """Return the name of the field for the output limit.

    OpenAI's reasoning models refuse the old name, and not all other servers know the new one.
    """
    # On Azure, a name with no known maker is a deployment, most likely of one of OpenAI's models.
    is_openai = (maker_of(route.model) or route.provider) in ("openai", "azure")
    is_translated = route.gateway != "direct" and not route.cloud
    return "max_completion_tokens" if is_openai and not is_translated else "max_tokens"
