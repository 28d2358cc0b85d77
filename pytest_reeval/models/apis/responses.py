"""A conversation over OpenAI's Responses API, and which models need it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict

from pytest_reeval.models.apis.chat import Chat, ChatCall
from pytest_reeval.models.loose_json import Json
from pytest_reeval.models.routing import PROVIDERS
from pytest_reeval.spec.models import Route

LAST_WITH_CHAT_TOOLS = (5, 5)
"""The last version of GPT that accepts tools over Chat Completions."""


def needs_responses(route: Route) -> bool:
    """Return whether to use the Responses API in place of Chat Completions.

    Servers other than OpenAI's may lack it, so with them it is used only for the models that
    require it.
    """
    name = route.model.rpartition("/")[2]
    if route.api != "openai" or re.search(r"gpt-[34]|audio|search-|chat-latest", name):
        return False
    if route.base_url == PROVIDERS["openai"].base_url or lacks_chat_completions(route):
        return True
    if re.match(r"(gpt-\d|o\d).*-(codex|pro)\b", name):
        return True
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", name)
    return version is not None and (int(version[1]), int(version[2] or 0)) > LAST_WITH_CHAT_TOOLS


def lacks_chat_completions(route: Route) -> bool:
    """Return whether a cloud serves one of OpenAI's own models over the Responses API alone."""
    return route.gateway in ("bedrock", "vertex") and bool(re.search(r"\bgpt-\d", route.model))


class ResponsesChat(Chat):
    """A chat that stores nothing with the provider, and so sends its reasoning back encrypted."""

    def request(self) -> tuple[str, Json]:
        body = {
            "model": self.model,
            "instructions": self.system,
            "input": self.messages,
            # A strict schema would make each optional parameter of an MCP tool a required one.
            "tools": [{"type": "function", "strict": False, **asdict(t)} for t in self.tools],
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        return "/v1/responses", body

    def add_reply(self, reply: Json) -> tuple[str, list[ChatCall]]:
        output = list(reply["output"])
        # The API refuses a reasoning item that no other item follows.
        while output and output[-1]["type"] == "reasoning":
            output.pop()
        self.messages += output
        calls = [
            ChatCall.parse(item["call_id"], item["name"], item["arguments"])
            for item in output
            if item["type"] == "function_call"
        ]
        said = [item for item in output if item["type"] == "message"]
        final = [item for item in said if item.get("phase") != "commentary"] or said
        parts = (part for item in final for part in item["content"])
        return "".join(part.get("text") or part.get("refusal") or "" for part in parts), calls

    def add_results(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        self.messages += [
            {"type": "function_call_output", "call_id": call.id, "output": output}
            for call, output in results
        ]
