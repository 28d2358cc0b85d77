"""Read the usage, the model and any error from a reply, whether it is streamed or whole."""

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
"""The limit on one streamed event, or on a reply that is not streamed."""


MAX_MESSAGE_LENGTH = 500


MAX_TOOL_INPUT_LENGTH = 64 * 1024


_REPLY_FIELDS = {"content", "choices", "output", "candidates", "answers", "usage"}


_KEEPALIVE_EVENTS = (
    *("ping", "keepalive", "message_start"),
    *("response.created", "response.queued", "response.in_progress"),
)

_AT_THE_LIMIT = re.compile(r"output limit was reached|^Token limit reached")
"""Errors that OpenAI and MiniMax send in place of a reply that the output limit cut."""


class Charge(NamedTuple):
    """One model's share of a reply. Some replies are the work of several models."""

    usage: Usage
    model: str | None
    extras: Mapping[str, int] = {}

    is_another_model: bool = False
    """Whether an advisor, a fallback or a tool did this, so the asked model's price is wrong."""


class ReplyReader(ABC):
    """Takes a reply's bytes through `feed` and `end`. Each subclass reads one API's events."""

    def __init__(self, *, streamed: bool) -> None:
        self._events = EventParser() if streamed else None
        self._whole = bytearray()

        self.model: str | None = None
        self.error: str | None = None
        self.error_details = ""
        """The whole error as JSON, with its type and code."""

        self.progress = 0
        """A number that grows when the model writes, but not on keep-alive events."""

        self.usage: Usage | None = None
        """The tokens that have been counted so far."""

        self.extras: dict[str, int] = {}
        """Counts of what else is charged for, under the price list's names."""

        self.stated_usd: float | None = None
        """The whole cost, if the reply states it."""

        self.tier: dict[str, str] = {}
        """The level of service, where that changes the price."""

        self.tool_input = ""
        """The start of what the model gave the tools that it called."""

        self.complete = False
        """Whether the model has finished, so that the usage is final."""

        self.reached_limit = False
        """Whether the model stopped only because it reached a limit on its output."""

        self.has_ended = False
        """Whether the last event or an error has come, after which all bytes are ignored."""

    def feed(self, chunk: bytes) -> None:
        if self.has_ended:
            return
        if self._events:
            for data in self._events.feed(chunk):
                if data.strip() == b"[DONE]":
                    self.complete = self.has_ended = True
                elif not self.has_ended:
                    self._read_event(load(data))
        else:
            self._whole += chunk
            self.progress += len(chunk.strip())
        if (self._events.pending if self._events else len(self._whole)) > MAX_EVENT_BYTES:
            self._fail(f"a part of the reply is over {MAX_EVENT_BYTES // 2**20} MiB")

    def end(self) -> None:
        if self._events:
            # Some servers leave out the blank line after the last event.
            self.feed(b"\n\n")
        elif not self.has_ended:
            whole = load(self._whole)
            # Gemini streams as one JSON array, unless it is asked for events.
            for event in whole if isinstance(whole, list) else [whole]:
                self._read_event(event)
            # Some servers report a failure with HTTP 200, in an object of their own design.
            self.complete |= any(dig(whole, part) is not None for part in _REPLY_FIELDS)

    @property
    def charges(self) -> list[Charge]:
        return [Charge(self.usage or Usage(), self.model, self.extras)]

    @property
    def text(self) -> str:
        """The start of a reply that was not streamed."""
        return _one_line(self._whole[: 8 * MAX_MESSAGE_LENGTH].decode(errors="replace"))

    def _read_event(self, event: object) -> None:
        if not isinstance(event, dict):
            return
        self._read(event)
        if (stated := stated_cost(event)) is not None:
            self.stated_usd = stated
        if error := event.get("error") or (event.get("type") == "error" and event):
            self._fail(error)
        if not self.error and not _is_keepalive(event):
            self.progress += 1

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
        self.has_ended = True

    def _note_tool_input(self, *pieces: object) -> None:
        for piece in filter(None, pieces):
            self.tool_input += str(piece)[: MAX_TOOL_INPUT_LENGTH - len(self.tool_input)]

    def _note_model(self, name: object) -> None:
        if name and isinstance(name, str):
            self.model = name[:MAX_MESSAGE_LENGTH]


def tier_of(data: object) -> dict[str, str]:
    """Return the fields of a request or a reply that name its level of service."""
    keys = ("service_tier", "speed", "inference_geo")
    said = {key: dig(data, key) for key in keys}
    said["service_tier"] = said["service_tier"] or dig(data, "serviceTier")
    return {key: value.lower() for key, value in said.items() if isinstance(value, str)}


def _is_keepalive(event: dict[str, Any]) -> bool:
    if "choices" not in event:
        return not event or event.get("type") in _KEEPALIVE_EVENTS
    deltas = [dig(choice, "delta") for choice in items(event, "choices")]
    fields = (field for delta in deltas if isinstance(delta, dict) for field in delta.items())
    return not any(value for key, value in fields if key != "role")


def _one_line(text: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in text[: 8 * MAX_MESSAGE_LENGTH])
    return " ".join(printable.split())[:MAX_MESSAGE_LENGTH]


def usage_with_cache(
    prompt: int, output: int, cache_read: int, cache_write: int, reasoning: int
) -> Usage:
    """Build a `Usage` from counts in which the prompt includes the cached tokens."""
    cache_read = min(cache_read, prompt)
    cache_write = min(cache_write, prompt - cache_read)
    fresh = prompt - cache_read - cache_write
    return Usage(fresh, output, cache_read, cache_write, min(reasoning, output))
