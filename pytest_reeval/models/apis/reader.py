"""What a model's reply says about itself, streamed or whole, in any API's format."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.apis.stated_cost import stated_cost
from pytest_reeval.models.loose_json import dig, items, load
from pytest_reeval.models.sse import EventParser

MAX_EVENT_BYTES = 64 * 1024 * 1024
"""Of one streamed event, or of a reply that is not streamed."""


MAX_MESSAGE_LENGTH = 500


MAX_TOOL_INPUT = 64 * 1024


_PARTS_OF_A_REPLY = {"content", "choices", "output", "candidates", "answers", "usage"}


_FILLERS = (
    *("ping", "keepalive", "message_start"),
    *("response.created", "response.queued", "response.in_progress"),
)

_AT_THE_LIMIT = re.compile(r"output limit was reached|^Token limit reached")
"""Errors that OpenAI and MiniMax send in place of a reply that the output limit cut."""


class Charge(NamedTuple):
    """What one model did for a reply. Some replies are the work of several."""

    usage: Usage
    model: str | None
    extras: Mapping[str, int] = {}

    is_another_model: bool = False
    """True of an advisor, a fallback or a tool, which a price for the asked model is not for."""


class ReplyReader(ABC):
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

        self.stated_usd: float | None = None
        """The whole cost, if the reply says it."""

        self.tier: dict[str, str] = {}
        """The level of service, where that changes the price."""

        self.tool_input = ""
        """The start of what the model gave the tools that it called."""

        self.complete = False
        """The model has finished, so the usage is final."""

        self.reached_limit = False
        """It finished only because it came to a limit on its length."""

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
            self.progress += len(chunk.strip())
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
    def charges(self) -> list[Charge]:
        return [Charge(self.usage or Usage(), self.model, self.extras)]

    @property
    def text(self) -> str:
        """The start of a reply that was not streamed."""
        return _one_line(self._whole[: 8 * MAX_MESSAGE_LENGTH].decode(errors="replace"))

    def _take(self, event: object) -> None:
        if not isinstance(event, dict):
            return
        self._read(event)
        if (stated := stated_cost(event)) is not None:
            self.stated_usd = stated
        if error := event.get("error") or (event.get("type") == "error" and event):
            self._fail(error)
        self.progress += not (self.error or _is_filler(event))

    @abstractmethod
    def _read(self, event: dict[str, Any]) -> None: ...

    def _fail(self, error: object) -> None:
        message = dig(error, "message") or error
        self.error = _one_line(message if isinstance(message, str) else json.dumps(message))
        self.reached_limit |= bool(_AT_THE_LIMIT.search(self.error))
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
    keys = ("service_tier", "speed", "inference_geo")
    said = {key: dig(data, key) for key in keys}
    said["service_tier"] = said["service_tier"] or dig(data, "serviceTier")
    return {key: value.lower() for key, value in said.items() if isinstance(value, str)}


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


def usage_with_cache(
    prompt: int, output: int, cache_read: int, cache_write: int, reasoning: int
) -> Usage:
    """From counts in which the prompt includes the cached tokens."""
    cache_read = min(cache_read, prompt)
    cache_write = min(cache_write, prompt - cache_read)
    fresh = prompt - cache_read - cache_write
    return Usage(fresh, output, cache_read, cache_write, min(reasoning, output))
