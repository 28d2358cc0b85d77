"""A conversation in which a model calls tools, as the `model` harness holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_reeval.models.loose_json import Json, load


@dataclass(frozen=True)
class ChatTool:
    """A tool that the model is offered, with the JSON schema of its parameters."""

    name: str
    description: str
    parameters: Json


class ChatCall(NamedTuple):
    """A tool call that the model made."""

    id: str
    name: str
    arguments: Json | None
    """The arguments, or None if the model wrote something that is not a JSON object."""

    @classmethod
    def parse(cls, id: str, name: str, text: str | None) -> ChatCall:
        arguments = load(text or "{}")
        return cls(id, name, arguments if isinstance(arguments, dict) else None)


class Chat(ABC):
    """The messages of one conversation, in the format of one API."""

    def __init__(self, model: str, system: str, tools: Sequence[ChatTool]) -> None:
        self.model = model
        self.system = system
        self.tools = tools
        self.messages: list[Json] = []

    def add_prompt(self, prompt: str) -> None:
        """Add a prompt from the user."""
        self.messages.append({"role": "user", "content": prompt})

    def raise_limit(self) -> bool:
        """Allow longer replies, and return False if there is no limit of ours left to raise."""
        return False

    @abstractmethod
    def request(self) -> tuple[str, Json]:
        """Return the path and the body of the next request."""

    @abstractmethod
    def add_reply(self, reply: Json) -> tuple[str, list[ChatCall]]:
        """Add the model's message, and return its text and its tool calls.

        The message is kept as it came, because providers want their signatures back.
        """

    @abstractmethod
    def add_results(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        """Add the result of each tool call."""
