"""A conversation in which a model calls tools, as the `model` harness holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_reeval.models.loose_json import Json


@dataclass(frozen=True)
class ChatTool:
    name: str
    description: str
    parameters: Json


class ChatCall(NamedTuple):
    id: str
    name: str
    arguments: Json | None
    """None if the model wrote something that is no JSON object."""


class Chat(ABC):
    def __init__(self, model: str, system: str, tools: Sequence[ChatTool]) -> None:
        self.model = model
        self.system = system
        self.tools = tools
        self.messages: list[Json] = []

    def say(self, prompt: str) -> None:
        self.messages.append({"role": "user", "content": prompt})

    def raise_limit(self) -> bool:
        """Allow longer replies. False if no limit of ours is left in the way."""
        return False

    @abstractmethod
    def request(self) -> tuple[str, Json]:
        """The path and the body."""

    @abstractmethod
    def hear(self, reply: Json) -> tuple[str, list[ChatCall]]:
        """Add the model's message as it came, since providers want their signatures back."""

    @abstractmethod
    def answer(self, results: Sequence[tuple[ChatCall, str]]) -> None: ...
