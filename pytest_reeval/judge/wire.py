"""Finding the answer to a prompt in what a model wrote."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from pytest_reeval.judge.prompt import Prompt
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import Json, Unusable
from pytest_reeval.spec.models import Api

# What open models put around their JSON. It is never searched for in prose, where a model may
# be quoting an object that the agent planted.
_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def answer_in(reply: str, prompt: Prompt, api: Api) -> Json:
    """The object that the model answered with, which fits the prompt. Raises `Unusable`."""
    return answer_from(FORMATS[api].form_answer(_object(reply)), prompt)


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
