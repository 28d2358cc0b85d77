"""What a model's reply says about itself, in each provider's format, streamed or whole."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any

from pytest_reeval.egress.loose_json import count, dig, items, load
from pytest_reeval.egress.sse import EventParser
from pytest_reeval.spec.models import Api
from pytest_reeval.spec.usage import Usage

MAX_EVENT_BYTES = 64 * 1024 * 1024
"""Of one streamed event, or of a reply that is not streamed."""

MAX_MESSAGE_LENGTH = 500
MAX_TOOL_INPUT = 64 * 1024

_PARTS_OF_A_REPLY = {"content", "choices", "output", "candidates", "answers", "usage"}
_FILLERS = (
    *("ping", "keepalive", "message_start"),
    *("response.created", "response.queued", "response.in_progress"),
)


class Reply(ABC):
    """Fed a reply's bytes. Subclasses read one family's events."""

    def __init__(self, *, streamed: bool) -> None:
        self._events = EventParser() if streamed else None
        self._whole = bytearray()

        self.model: str | None = None
        self.error: str | None = None
        self.error_details = ""
        """All of the error, with its type and code."""

        self.progress = 0
        """It grows with what the model writes, and not with what only keeps a connection open."""

        self.usage: Usage | None = None
        """As counted so far."""

        self.extras: dict[str, int] = {}
        """What else is charged for, under the price list's names."""

        self.tier: dict[str, str] = {}
        """The level of service, where that changes the price."""

        self.tool_input = ""
        """The start of what the model gave the tools that it called."""

        self.complete = False
        """The model has finished, so the usage is final."""

        self.over = False
        """Nothing that follows matters."""

    def feed(self, chunk: bytes) -> None:
        if self.over:
            return
        if self._events:
            for data in self._events.feed(chunk):
                if data.strip() == b"[DONE]":
                    self.complete = self.over = True
                elif not self.over:
                    self._take(load(data))
        else:
            self._whole += chunk
            self.progress += bool(chunk.strip())
        if (self._events.pending if self._events else len(self._whole)) > MAX_EVENT_BYTES:
            self._fail(f"a part of the reply is over {MAX_EVENT_BYTES // 2**20} MiB")

    def end(self) -> None:
        if self._events:
            # Some servers leave out the blank line after the last event.
            self.feed(b"\n\n")
        elif not self.over:
            whole = load(self._whole)
            # Gemini streams as one JSON array, unless it is asked for events.
            for event in whole if isinstance(whole, list) else [whole]:
                self._take(event)
            # Some servers tell of a failure with HTTP 200, in an object of their own design.
            self.complete |= any(dig(whole, part) is not None for part in _PARTS_OF_A_REPLY)

    @property
    def text(self) -> str:
        """The start of a reply that was not streamed."""
        return _one_line(self._whole[: 8 * MAX_MESSAGE_LENGTH].decode(errors="replace"))

    def _take(self, event: object) -> None:
        if not isinstance(event, dict):
            return
        self.progress += not _is_filler(event)
        self._read(event)
        if error := event.get("error") or (event.get("type") == "error" and event):
            self._fail(error)

    @abstractmethod
    def _read(self, event: dict[str, Any]) -> None: ...

    def _fail(self, error: object) -> None:
        message = dig(error, "message") or error
        self.error = _one_line(message if isinstance(message, str) else json.dumps(message))
        if isinstance(error, dict):
            # Groq quotes what the model wrote, which says nothing of the error.
            error = {key: value for key, value in error.items() if key != "failed_generation"}
        self.error_details = json.dumps(error)[: 8 * MAX_MESSAGE_LENGTH]
        self.over = True

    def _note_tool_input(self, *pieces: object) -> None:
        for piece in filter(None, pieces):
            self.tool_input += str(piece)[: MAX_TOOL_INPUT - len(self.tool_input)]

    def _note_model(self, name: object) -> None:
        if name and isinstance(name, str):
            self.model = name[:MAX_MESSAGE_LENGTH]


def tier_of(data: object) -> dict[str, str]:
    keys = ("service_tier", "speed")
    return {key: value for key in keys if isinstance(value := dig(data, key), str)}


def _is_filler(event: dict[str, Any]) -> bool:
    if "choices" not in event:
        return not event or event.get("type") in _FILLERS
    deltas = (dig(choice, "delta") for choice in items(event, "choices"))
    return not any(
        value
        for delta in deltas
        if isinstance(delta, dict)
        for key, value in delta.items()
        if key != "role"
    )


def _one_line(text: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in text[: 8 * MAX_MESSAGE_LENGTH])
    return " ".join(printable.split())[:MAX_MESSAGE_LENGTH]


def _split(prompt: int, output: int, cache_read: int, cache_write: int, reasoning: int) -> Usage:
    """From counts in which the prompt includes the cached tokens."""
    cache_read = min(cache_read, prompt)
    cache_write = min(cache_write, prompt - cache_read)
    fresh = prompt - cache_read - cache_write
    return Usage(fresh, output, cache_read, cache_write, min(reasoning, output))


class _Anthropic(Reply):
    def __init__(self, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._counts: dict[str, object] = {}

    def _read(self, event: dict[str, Any]) -> None:
        if event.get("type") == "message_stop":
            self.complete = self.over = True
        message = event.get("message") if event.get("type") == "message_start" else event
        self._note_model(dig(message, "model"))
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


class _OpenAi(Reply):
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
        if event.get("type") == "response.failed":
            self._fail(dig(response, "error") or "the response failed")

    def _read_choice(self, choice: object) -> None:
        for call in items(dig(choice, "delta") or dig(choice, "message"), "tool_calls"):
            self._note_tool_input(dig(call, "function", "arguments"))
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
                self.usage = _split(
                    prompt,
                    max(count(counts, f"{written}_tokens"), rest),
                    count(counts, f"{sent}_tokens_details", "cached_tokens"),
                    count(counts, f"{sent}_tokens_details", "cache_write_tokens"),
                    count(counts, f"{written}_tokens_details", "reasoning_tokens"),
                )
                return


class _Google(Reply):
    def _read(self, event: dict[str, Any]) -> None:
        self._note_model(event.get("modelVersion"))
        if dig(counts := event.get("usageMetadata"), "promptTokenCount") is not None:
            thoughts = count(counts, "thoughtsTokenCount")
            self.usage = _split(
                count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount"),
                count(counts, "candidatesTokenCount") + thoughts,
                count(counts, "cachedContentTokenCount"),
                0,
                thoughts,
            )
        for candidate in items(event, "candidates"):
            parts = items(dig(candidate, "content"), "parts")
            self._note_tool_input(*(dig(part, "functionCall", "args") for part in parts))
        reasons = [dig(candidate, "finishReason") for candidate in items(event, "candidates")]
        if any(reasons) or dig(event, "promptFeedback", "blockReason"):
            self.complete = True
        if reasons in (["MALFORMED_FUNCTION_CALL"], ["UNEXPECTED_TOOL_CALL"]):
            self._fail(f"the reply ended in {reasons[0]}")


REPLIES: dict[Api, type[Reply]] = {
    "anthropic": _Anthropic,
    "openai": _OpenAi,
    "google": _Google,
    "typesafe": _OpenAi,
}
