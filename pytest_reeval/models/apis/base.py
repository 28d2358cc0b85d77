"""What the module of each API must provide, and the helpers that those modules share."""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pytest_reeval.models.apis.chat import Chat
from pytest_reeval.models.apis.reader import ReplyReader
from pytest_reeval.models.loose_json import Json
from pytest_reeval.spec.models import Route

_FINISHED = (
    *("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end"),
    *("complete", "completed", "finish_reason_unspecified"),
)


class UnusableReply(Exception):
    """A reply that holds no answer. The message completes a sentence that starts "the reply"."""


def _typed_text(text: str) -> Json:
    return {"type": "text", "text": text}


@dataclass(frozen=True, kw_only=True)
class JsonPrompt:
    """A question that the model must answer with one JSON object, as a judge does."""

    system: str
    message: str
    images: Mapping[str, bytes]
    """PNG files, keyed by name."""

    schema: Json

    question: str
    evidence: Mapping[str, Any]
    """The material that `message` was made from, for a model that takes it separately."""

    max_tokens: ClassVar[int] = 8192
    """The output limit, which leaves a reasoning model room to think."""

    def parts(
        self, image: Callable[[str], Json], text: Callable[[str], Json] = _typed_text
    ) -> list[Json]:
        """Return the parts of the user's message, as built by `image` (from base64) and `text`."""
        parts = []
        for name, png in self.images.items():
            parts += [text(f'Image "{name}":'), image(base64.b64encode(png).decode())]
        return [*parts, text(self.message)]


class ApiFormat(ABC):
    """How to write one API's requests and read its replies."""

    endpoints: ClassVar[str] = "(?!)"
    """A pattern for the methods and paths that an agent may call.

    The group `free` matches endpoints that use no tokens, and the group `model` captures the
    model's name.
    """

    fixed_limit_paths: ClassVar[tuple[str, ...]] = ()
    """The endings of paths that take no output limit, or do not report reaching it."""

    key_header: ClassVar[str | None] = None
    """The header in which the provider takes its key, if that is not a bearer token."""

    headers: ClassVar[Mapping[str, str]] = {}
    """Headers to add to the requests that we write ourselves."""

    schema_fields: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The places in a `json_request` that ask for structured output, which some servers lack."""

    reader: ClassVar[type[ReplyReader]]
    chat: ClassVar[type[Chat]]

    @abstractmethod
    def json_request(self, prompt: JsonPrompt, route: Route, options: Json) -> tuple[str, Json]:
        """Return the path and the body of a request, with the user's `options` merged in."""

    @abstractmethod
    def json_answer(self, reply: Json) -> str:
        """Return the model's text. Raise `UnusableReply` if it refused or was cut off."""

    @abstractmethod
    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        """Return the merge patch that limits a request's output to `tokens`."""

    def thinking_budget(self, request: Json) -> int:
        """Return the tokens that a request sets aside for thinking.

        The output limit must stay above this, because lowering it would change how the agent
        behaves.
        """
        return 0


def check_finished(stop_reason: object) -> None:
    """Raise `UnusableReply` unless the model stopped by itself.

    Servers that imitate another's API often use their own word for that, or none.
    """
    if stop_reason and str(stop_reason).lower() not in _FINISHED:
        raise UnusableReply(f"was cut off or refused ({stop_reason})")


def joined_text(parts: object) -> str:
    """Join the text in the parts of a message, leaving out the model's thoughts."""
    return "".join(
        part["text"]
        for part in (parts if isinstance(parts, list) else ())
        if isinstance(part, dict) and isinstance(part.get("text"), str) and not part.get("thought")
    )
