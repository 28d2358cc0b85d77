"""Google's Gemini API."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.apis.base import (
    ApiFormat,
    JsonPrompt,
    UnusableReply,
    check_finished,
    joined_text,
)
from pytest_reeval.models.apis.chat import Chat, ChatCall
from pytest_reeval.models.apis.reader import Charge, ReplyReader, tier_of, usage_with_cache
from pytest_reeval.models.loose_json import Json, count, dig, items, merged
from pytest_reeval.spec.models import Route

_REQUEST_FIELDS = ("generationConfig", "safetySettings", "serviceTier")

_KINDS = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
"""The price list's name for each modality that may have a rate of its own."""

_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}


class GoogleReader(ReplyReader):
    def __init__(self, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._queries: set[str] = set()

    @property
    def charges(self) -> list[Charge]:
        """One charge. Before Gemini 3, all the queries of a prompt are charged as one search."""
        searches = len(self._queries)
        if re.search(r"gemini-[12]\b", self.model or ""):
            searches = min(searches, 1)
        return [Charge(self.usage or Usage(), self.model, self.extras | {"web_searches": searches})]

    def _read(self, event: dict[str, Any]) -> None:
        self._note_model(event.get("modelVersion"))
        if dig(counts := event.get("usageMetadata"), "promptTokenCount") is not None:
            thoughts = count(counts, "thoughtsTokenCount")
            self.usage = usage_with_cache(
                count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount"),
                count(counts, "candidatesTokenCount") + thoughts,
                count(counts, "cachedContentTokenCount"),
                0,
                thoughts,
            )
            self.extras = _by_kind(counts)
            self.tier = tier_of(counts)
        for candidate in items(event, "candidates"):
            for key in ("webSearchQueries", "imageSearchQueries"):
                queries = items(dig(candidate, "groundingMetadata"), key)
                self._queries.update(f"{key} {query}" for query in queries if query)
            parts = items(dig(candidate, "content"), "parts")
            self._note_tool_input(*(dig(part, "functionCall", "args") for part in parts))
        reasons = [dig(candidate, "finishReason") for candidate in items(event, "candidates")]
        if any(reasons) or dig(event, "promptFeedback", "blockReason"):
            self.complete = True
        self.reached_limit |= "MAX_TOKENS" in reasons or "CONTINUATION" in reasons
        if reasons in (["MALFORMED_FUNCTION_CALL"], ["UNEXPECTED_TOOL_CALL"]):
            self._fail(f"the reply ended in {reasons[0]}")


def _by_kind(counts: object) -> dict[str, int]:
    """Return the token counts of each modality, under the price list's names."""
    tokens = Counter[str]()
    for key, name in _DETAILS.items():
        for detail in items(counts, key):
            if kind := _KINDS.get(str(dig(detail, "modality"))):
                tokens[name.format(kind)] += count(detail, "tokenCount")
                # The price list needs a count of cached tokens for each kind, even if it is 0.
                tokens[f"cache_{kind}_read_tokens"] += 0
    return dict(tokens)


class GoogleChat(Chat):
    def add_prompt(self, prompt: str) -> None:
        self.messages.append({"role": "user", "parts": [{"text": prompt}]})

    def request(self) -> tuple[str, Json]:
        declarations = [
            {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters}
            for t in self.tools
        ]
        body = {
            "systemInstruction": {"parts": [{"text": self.system}]},
            "contents": self.messages,
            "tools": [{"functionDeclarations": declarations}],
        }
        return f"/v1beta/models/{self.model}:generateContent", body

    def add_reply(self, reply: Json) -> tuple[str, list[ChatCall]]:
        # There is no candidate for a prompt that was blocked.
        candidate = next(iter(items(reply, "candidates")), None)
        if parts := items(dig(candidate, "content"), "parts"):
            self.messages.append({"role": "model", "parts": parts})
        made = [part["functionCall"] for part in parts if "functionCall" in part]
        calls = [ChatCall(call.get("id", ""), call["name"], call.get("args", {})) for call in made]
        return "".join(part.get("text", "") for part in parts if not part.get("thought")), calls

    def add_results(self, results: Sequence[tuple[ChatCall, str]]) -> None:
        parts = []
        for call, output in results:
            response = {"name": call.name, "response": {"output": output}}
            parts.append({"functionResponse": response | ({"id": call.id} if call.id else {})})
        self.messages.append({"role": "user", "parts": parts})


class GoogleFormat(ApiFormat):
    endpoints = (
        r"POST /v1(alpha|beta)?/models/(?P<model>\w[\w.@-]*(/\w[\w.@-]*)*):"
        r"(generateContent|streamGenerateContent|(?P<free>countTokens))"
    )
    key_header = "x-goog-api-key"
    schema_fields = (("generationConfig", "responseJsonSchema"),)
    reader = GoogleReader
    chat = GoogleChat

    def json_request(self, prompt: JsonPrompt, route: Route, options: Json) -> tuple[str, Json]:
        def image(data: str) -> Json:
            return {"inlineData": {"mimeType": "image/png", "data": data}}

        parts = prompt.parts(image, text=lambda text: {"text": text})
        body = {
            "systemInstruction": {"parts": [{"text": prompt.system}]},
            "contents": [{"role": "user", "parts": parts}],
            "generationConfig": {
                "maxOutputTokens": prompt.max_tokens,
                "responseMimeType": "application/json",
                "responseJsonSchema": prompt.schema,
            },
        }
        tuning = {key: options[key] for key in options if key not in _REQUEST_FIELDS}
        rest = {key: options[key] for key in options if key in _REQUEST_FIELDS}
        tuned = merged(merged(body, {"generationConfig": tuning}), rest)
        return f"/v1beta/models/{route.model}:generateContent", tuned

    def json_answer(self, reply: Json) -> str:
        match reply:
            case {"promptFeedback": {"blockReason": str()}}:
                raise UnusableReply("is a refusal")
            case {"candidates": [dict(candidate), *_]}:
                check_finished(candidate.get("finishReason"))
                return joined_text(dig(candidate, "content", "parts"))
        return ""

    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        config = "generation_config" if "generation_config" in request else "generationConfig"
        return {config: {"max_output_tokens": None, "maxOutputTokens": tokens}}
