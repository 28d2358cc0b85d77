"""A conversation with tools, in the wire format of each API."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from pytest_reeval.harness.json_lines import parse_object
from pytest_reeval.harness.own import MeteredModel

MAX_OUTPUT_TOKENS = 8192

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json | None
    """None if the model wrote something that is no JSON object."""


class Chat(ABC):
    def __init__(self, model: MeteredModel, system: str, tools: Sequence[Tool]) -> None:
        self.model = model
        self.system = system
        self.tools = tools
        self.messages: list[Json] = []

    def say(self, prompt: str) -> None:
        self.messages.append({"role": "user", "content": prompt})

    @abstractmethod
    def request(self) -> tuple[str, dict[str, str], Json]:
        """The path, the headers and the body."""

    @abstractmethod
    def hear(self, reply: Json) -> tuple[str, list[Call]]:
        """Add the model's message as it came, since providers want their signatures back."""

    @abstractmethod
    def answer(self, results: Sequence[tuple[Call, str]]) -> None: ...


class OpenAIChat(Chat):
    def request(self) -> tuple[str, dict[str, str], Json]:
        body = {
            "model": self.model.name,
            "messages": [{"role": "system", "content": self.system}, *self.messages],
            "tools": [{"type": "function", "function": asdict(tool)} for tool in self.tools],
        }
        return "/chat/completions", {"authorization": f"Bearer {self.model.api_key}"}, body

    def hear(self, reply: Json) -> tuple[str, list[Call]]:
        self.messages.append(message := reply["choices"][0]["message"])
        calls = [
            Call(c["id"], c["function"]["name"], parse_object(c["function"]["arguments"] or "{}"))
            for c in message.get("tool_calls") or ()
        ]
        return message.get("content") or "", calls

    def answer(self, results: Sequence[tuple[Call, str]]) -> None:
        for call, output in results:
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


class AnthropicChat(Chat):
    def request(self) -> tuple[str, dict[str, str], Json]:
        body = {
            "model": self.model.name,
            "max_tokens": MAX_OUTPUT_TOKENS,
            "system": self.system,
            "messages": self.messages,
            "tools": [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in self.tools
            ],
        }
        headers = {"x-api-key": self.model.api_key, "anthropic-version": "2023-06-01"}
        return "/v1/messages", headers, body

    def hear(self, reply: Json) -> tuple[str, list[Call]]:
        if blocks := reply["content"]:
            self.messages.append({"role": "assistant", "content": blocks})
        calls = [Call(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        return "".join(block["text"] for block in blocks if block["type"] == "text"), calls

    def answer(self, results: Sequence[tuple[Call, str]]) -> None:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": output}
            for call, output in results
        ]
        self.messages.append({"role": "user", "content": blocks})


class GoogleChat(Chat):
    def say(self, prompt: str) -> None:
        self.messages.append({"role": "user", "parts": [{"text": prompt}]})

    def request(self) -> tuple[str, dict[str, str], Json]:
        declarations = [
            {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters}
            for t in self.tools
        ]
        body = {
            "systemInstruction": {"parts": [{"text": self.system}]},
            "contents": self.messages,
            "tools": [{"functionDeclarations": declarations}],
        }
        path = f"/v1beta/models/{self.model.name}:generateContent"
        return path, {"x-goog-api-key": self.model.api_key}, body

    def hear(self, reply: Json) -> tuple[str, list[Call]]:
        if parts := reply["candidates"][0].get("content", {}).get("parts", []):
            self.messages.append({"role": "model", "parts": parts})
        made = [part["functionCall"] for part in parts if "functionCall" in part]
        calls = [Call(call.get("id", ""), call["name"], call.get("args", {})) for call in made]
        return "".join(part.get("text", "") for part in parts if not part.get("thought")), calls

    def answer(self, results: Sequence[tuple[Call, str]]) -> None:
        responses = [
            {"name": call.name, "response": {"output": output}}
            | ({"id": call.id} if call.id else {})
            for call, output in results
        ]
        self.messages.append(
            {"role": "user", "parts": [{"functionResponse": r} for r in responses]}
        )


CHATS: dict[str, type[Chat]] = {
    "openai": OpenAIChat,
    "anthropic": AnthropicChat,
    "google": GoogleChat,
}
