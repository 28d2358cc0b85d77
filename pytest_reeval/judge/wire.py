"""The wire format of each API: the request for a prompt, and the answer in a reply."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pytest_reeval.judge.prompt import Prompt
from pytest_reeval.spec.models import Api, Route

MAX_OUTPUT_TOKENS = 8192
"""Room for a reasoning model to think. The answer itself is a few lines."""

Json = dict[str, Any]

_GOOGLE_REQUEST_FIELDS = ("generationConfig", "safetySettings", "serviceTier")

# What open models put around their JSON. It is never searched for in prose, where a model may
# be quoting an object that the agent planted.
_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Unusable(Exception):
    """A reply that holds no answer. Its message completes "the reply ..."."""


def request_for(prompt: Prompt, route: Route, options: Mapping[str, Any]) -> tuple[str, bytes]:
    """The URL and the body, with the user's `options` merged in."""
    path, body = _REQUESTS[route.api](prompt, route)
    if route.api == "google":
        tuning = {key: options[key] for key in options if key not in _GOOGLE_REQUEST_FIELDS}
        body = _merged(body, {"generationConfig": tuning})
        options = {key: options[key] for key in options if key not in tuning}
    text = json.dumps(_merged(body, options), ensure_ascii=False)
    return route.url(path), text.encode(errors="replace")


def answer_in(reply: str, prompt: Prompt, api: Api) -> Json:
    """The object that the model answered with, which fits the prompt. Raises `Unusable`."""
    return answer_from(_TEXTS[api](_object(reply)), prompt)


def answer_from(text: str, prompt: Prompt) -> Json:
    """The same, from what the model wrote."""
    text = _THOUGHTS.sub("", text).strip()
    fenced = _FENCE.fullmatch(text)
    answer = _object(fenced[1] if fenced else text)
    if not isinstance(answer.get("reason"), str):
        raise Unusable("gives no reason")
    for name, schema in prompt.reply_fields.items():
        if not _fits(answer.get(name), schema):
            raise Unusable(f"has no valid {name}")
    return answer


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    if schema["type"] == "array":
        # Whoever asked checks the items, so that one bad item does not lose the rest.
        return isinstance(value, list)
    if schema["type"] == "number":
        # Every number is a probability. The schema cannot say so: Anthropic refuses a range.
        return type(value) in (int, float) and 0 <= value <= 1
    return isinstance(value, str) and bool(value.strip()) and value in schema.get("enum", [value])


def _object(text: str) -> Json:
    if not text.strip():
        raise Unusable("is empty")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise Unusable("is not JSON") from None
    if not isinstance(value, dict):
        raise Unusable("is not a JSON object")
    return value


def _merged(base: object, patch: Mapping[str, Any]) -> Json:
    """A JSON merge patch (RFC 7386): objects are merged, and null removes a field."""
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merged(merged.get(key), value) if isinstance(value, dict) else value
    return merged


def _content(
    prompt: Prompt, text: Callable[[str], Json], image: Callable[[str], Json]
) -> tuple[str, list[Json]]:
    """The system prompt, and the parts of the user's message."""
    system, message = prompt.texts()
    parts = []
    for name, png in prompt.images.items():
        parts += [text(f'Image "{name}":'), image(base64.b64encode(png).decode())]
    return system, [*parts, text(message)]


def _typed_text(text: str) -> Json:
    return {"type": "text", "text": text}


def _anthropic_request(prompt: Prompt, route: Route) -> tuple[str, Json]:
    def image(data: str) -> Json:
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}

    system, parts = _content(prompt, _typed_text, image)
    return "/v1/messages", {
        "model": route.model,
        "max_tokens": MAX_OUTPUT_TOKENS,
        "system": system,
        "messages": [{"role": "user", "content": parts}],
        "output_config": {"format": {"type": "json_schema", "schema": prompt.schema}},
    }


def _openai_request(prompt: Prompt, route: Route) -> tuple[str, Json]:
    def image(data: str) -> Json:
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    system, parts = _content(prompt, _typed_text, image)
    # OpenAI's reasoning models refuse the old name, and other servers do not all know the new.
    is_openai = (route.provider, route.gateway) == ("openai", "direct")
    return "/v1/chat/completions", {
        "model": route.model,
        "max_completion_tokens" if is_openai else "max_tokens": MAX_OUTPUT_TOKENS,
        "messages": [
            {"role": "system", "content": system},
            {"role": "user", "content": parts if prompt.images else parts[0]["text"]},
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": prompt.schema},
        },
    }


def _google_request(prompt: Prompt, route: Route) -> tuple[str, Json]:
    system, parts = _content(
        prompt,
        lambda text: {"text": text},
        lambda data: {"inlineData": {"mimeType": "image/png", "data": data}},
    )
    return f"/v1beta/models/{route.model}:generateContent", {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": [{"role": "user", "parts": parts}],
        "generationConfig": {
            "maxOutputTokens": MAX_OUTPUT_TOKENS,
            "responseMimeType": "application/json",
            "responseJsonSchema": prompt.schema,
        },
    }


def _typesafe_request(prompt: Prompt, route: Route) -> tuple[str, Json]:
    """A decision model takes the evidence apart from the question. A "noul" is P(yes)."""
    body: Json = {
        "model": route.model,
        "state": dict(prompt.shown),
        "questions": {"score": {"type": "noul", "instructions": prompt.question}},
    }
    for name, png in prompt.images.items():
        placeholder = f"<image:{hashlib.sha256(png).hexdigest()[:32]}>"
        asset = {"type": "image", "format": "png", "data_base64": base64.b64encode(png).decode()}
        body["state"].setdefault("images", {})[name] = placeholder
        body.setdefault("assets", {})[placeholder] = asset
    return "/v1/systemone", body


def _anthropic_text(reply: Json) -> str:
    _must_be_finished(reply.get("stop_reason"), "end_turn")
    return _joined(reply.get("content"))


def _openai_text(reply: Json) -> str:
    match reply:
        case {"choices": [{"message": {"refusal": str(refusal)}}, *_]} if refusal:
            raise Unusable("is a refusal")
        case {"choices": [{"message": {"content": content}} as choice, *_]}:
            _must_be_finished(choice.get("finish_reason"), "stop", "eos")
            return content if isinstance(content, str) else _joined(content)
    return ""


def _google_text(reply: Json) -> str:
    match reply:
        case {"promptFeedback": {"blockReason": str()}}:
            raise Unusable("is a refusal")
        case {"candidates": [dict(candidate), *_]}:
            _must_be_finished(candidate.get("finishReason"), "STOP")
            content = candidate.get("content")
            return _joined(content.get("parts")) if isinstance(content, dict) else ""
    return ""


def _typesafe_text(reply: Json) -> str:
    match reply:
        case {"answers": {"score": {"noul": score}}}:
            return json.dumps({"reason": "", "score": score})
    return ""


def _must_be_finished(stop_reason: object, *normal: str) -> None:
    if stop_reason is not None and stop_reason not in normal:
        raise Unusable(f"was cut off or refused ({stop_reason})")


def _joined(parts: object) -> str:
    """The text among the parts of a message, without the model's thoughts."""
    return "".join(
        part["text"]
        for part in (parts if isinstance(parts, list) else ())
        if isinstance(part, dict) and isinstance(part.get("text"), str) and not part.get("thought")
    )


_REQUESTS = {
    "anthropic": _anthropic_request,
    "openai": _openai_request,
    "google": _google_request,
    "typesafe": _typesafe_request,
}
_TEXTS = {
    "anthropic": _anthropic_text,
    "openai": _openai_text,
    "google": _google_text,
    "typesafe": _typesafe_text,
}
