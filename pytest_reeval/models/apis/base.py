"""What each API's format must say of its requests and its replies."""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pytest_reeval.models.apis.chat import Chat
from pytest_reeval.models.apis.reader import ReplyReader
from pytest_reeval.models.loose_json import Json, load
from pytest_reeval.spec.models import Route

MAX_OUTPUT_TOKENS = 8192
"""Of the requests that we write. It is room for a reasoning model to think."""

_FINISHED = (
    *("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end"),
    *("complete", "completed", "finish_reason_unspecified"),
)


class Unusable(Exception):
    """A reply that holds no answer. Its message completes "the reply ..."."""


@dataclass(frozen=True, kw_only=True)
class Form:
    """A question that is to be answered with one JSON object."""

    system: str
    message: str
    images: Mapping[str, bytes]
    """PNG files, by name."""

    schema: Json

    question: str
    evidence: Mapping[str, Any]
    """What `message` is made from, for a model that takes them apart."""

    def parts(self, text: Callable[[str], Json], image: Callable[[str], Json]) -> list[Json]:
        """Of the user's message. `image` is given base64."""
        parts = []
        for name, png in self.images.items():
            parts += [text(f'Image "{name}":'), image(base64.b64encode(png).decode())]
        return [*parts, text(self.message)]


class ApiFormat(ABC):
    endpoints: ClassVar[str] = "(?!)"
    """A pattern of the methods and paths that an agent may call. Its group `free` makes no tokens,
    and its group `model` names the model."""

    fixed_limit_paths: ClassVar[tuple[str, ...]] = ()
    """The ends of paths that take no output limit, or do not say when a reply reached it."""

    key_header: ClassVar[str | None] = None
    """Where the provider itself takes its key, if not as a bearer token."""

    headers: ClassVar[Mapping[str, str]] = {}
    """For the requests that we write."""

    reader: ClassVar[type[ReplyReader]]
    chat: ClassVar[type[Chat]]

    @abstractmethod
    def form_request(self, form: Form, route: Route, options: Json) -> tuple[str, Json]:
        """The path and the body, with the user's `options` merged in."""

    @abstractmethod
    def form_answer(self, reply: Json) -> str:
        """What the model wrote. Raises `Unusable`."""

    @abstractmethod
    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        """What to merge into a request to limit its output."""

    def thinking_budget(self, request: Json) -> int:
        """What the output limit must be above. With a smaller one, it would be another agent."""
        return 0


def merged(base: object, patch: Mapping[str, Any]) -> Json:
    """A JSON merge patch (RFC 7386): objects are merged, and null removes a field."""
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value) if isinstance(value, dict) else value
    return result


def parse_arguments(text: str | None) -> Json | None:
    arguments = load(text or "{}")
    return arguments if isinstance(arguments, dict) else None


def typed_text(text: str) -> Json:
    return {"type": "text", "text": text}


def must_be_finished(stop_reason: object) -> None:
    """Servers that speak another's API often keep their own word for it, or give none."""
    if stop_reason and str(stop_reason).lower() not in _FINISHED:
        raise Unusable(f"was cut off or refused ({stop_reason})")


def joined(parts: object) -> str:
    """The text among the parts of a message, without the model's thoughts."""
    return "".join(
        part["text"]
        for part in (parts if isinstance(parts, list) else ())
        if isinstance(part, dict) and isinstance(part.get("text"), str) and not part.get("thought")
    )
