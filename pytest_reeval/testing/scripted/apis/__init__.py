"""The wire formats of the scripted model, one module each.

They share no code with `pytest_reeval.models.apis`, because they are used to test it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from pytest_reeval.testing.scripted.apis import anthropic, chat, gemini, responses
from pytest_reeval.testing.scripted.exchange import ConversationEntry, Json, Request, Response, Tool


class Api(Protocol):
    """What each module has, to read a request and to write a response."""

    SCHEMA_PATHS: list[str]
    """Where a request may have the JSON schema of its reply, as keys joined by dots."""

    def entries(self, body: Json) -> Iterator[ConversationEntry]: ...
    def tools(self, body: Json) -> Iterator[Tool]: ...
    def whole(self, request: Request, response: Response) -> Json: ...
    def stream(self, request: Request, response: Response) -> Iterator[Json | str]: ...
    def error(self, status: int, message: str) -> Json: ...


BY_PATH_ENDING: dict[str, Api] = {
    "/messages": anthropic,
    "/chat/completions": chat,
    "/responses": responses,
    ":generateContent": gemini,
    ":streamGenerateContent": gemini,
}
