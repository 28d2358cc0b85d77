"""TypeSafe's System One API, whose models give a probability and no text."""

from __future__ import annotations

import base64
import hashlib
import json

from pytest_reeval.models.apis.base import ApiFormat, JsonPrompt
from pytest_reeval.models.apis.openai import OpenAiReader
from pytest_reeval.models.loose_json import Json, merged
from pytest_reeval.spec.models import Route


class TypeSafeFormat(ApiFormat):
    reader = OpenAiReader

    def json_request(self, prompt: JsonPrompt, route: Route, options: Json) -> tuple[str, Json]:
        """Send the evidence apart from the question. A "noul" is the probability of yes."""
        body: Json = {
            "model": route.model,
            "state": dict(prompt.evidence),
            "questions": {"score": {"type": "noul", "instructions": prompt.question}},
        }
        for name, png in prompt.images.items():
            placeholder = f"<image:{hashlib.sha256(png).hexdigest()[:32]}>"
            data = base64.b64encode(png).decode()
            asset = {"type": "image", "format": "png", "data_base64": data}
            body["state"].setdefault("images", {})[name] = placeholder
            body.setdefault("assets", {})[placeholder] = asset
        return "/v1/systemone", merged(body, options)

    def json_answer(self, reply: Json) -> str:
        match reply:
            case {"answers": {"score": {"noul": score}}}:
                return json.dumps({"reason": "", "score": score})
        return ""

    def output_limit(self, request: Json, route: Route, tokens: int) -> Json:
        """Change nothing, because the model writes one number, which is within any limit."""
        return {}
