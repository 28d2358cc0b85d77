"""The most that a model request can use, judged before it is sent."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.apis.reader import tier_of
from pytest_reeval.models.budget import Spend
from pytest_reeval.models.loose_json import count, dig, items
from pytest_reeval.models.media import MENTIONED, media_in
from pytest_reeval.models.prices import cost
from pytest_reeval.models.routing import maker_of
from pytest_reeval.spec.models import Price, Route

UNSTATED_OUTPUT_TOKENS = 128_000
"""The output of a request that sets no limit of its own."""

STORED_INPUT_TOKENS = 1_000_000
"""The input of a request that continues from something that the provider has stored."""

ADDED_INPUT_TOKENS = 2_000
"""What providers put around a prompt, such as their instructions for using tools."""

REMEMBERED = 8
"""An agent's subagents and side requests are conversations of their own."""

_STORED = [
    *(["previous_response_id"], ["conversation"], ["prompt", "id"]),
    *(["cachedContent"], ["cached_content"], ["thread", "previous_message_id"]),
]


class _Part(NamedTuple):
    """A field of a request, or one item of a field that is a list."""

    digest: int
    most_tokens: int
    has_audio: bool

    is_deferred: bool
    """Such a tool is in no count until it is loaded, which a few bytes can do at any time."""


@dataclass(frozen=True)
class WorstCase:
    parts: Counter[_Part]
    input: int

    limit: int | None
    """On the output of each answer, if the request states one."""

    beyond_limit: int
    """Output that the limit does not hold back. xAI's leaves out reasoning and tool calls."""

    answers: int
    tier: Mapping[str, str]

    dear_input: tuple[str, ...]
    dear_output: tuple[str, ...]
    """The price list's names for what the tokens may be that has a rate of its own."""

    fallbacks: tuple[str, ...]
    """The models that the provider may run after the one that is asked for."""

    in_background: bool
    """The model goes on after the reply, which only says that it has begun."""

    @property
    def output(self) -> int:
        return self.limit or UNSTATED_OUTPUT_TOKENS

    def spend(self, route: Route, prices: Mapping[str, Price], limit: int) -> Spend:
        """With this limit on the output."""
        output = (limit + self.beyond_limit) * self.answers
        usd = self._dearest(route, prices, output)
        total = Spend.of(usd, self.input + output, output)
        for model in self.fallbacks:
            more = self._dearest(replace(route, model=model), prices, output) or usd
            total = total.plus(Spend.of(more, self.input + output, output))
        return total

    def _dearest(self, route: Route, prices: Mapping[str, Price], output: int) -> float | None:
        fresh = Usage(input=self.input, output=output)
        cached = Usage(cache_write=self.input, output=output)
        inputs: list[tuple[Usage, dict[str, int]]] = [(fresh, {}), (cached, {})]
        for name in self.dear_input:
            inputs.append((cached if name.startswith("cache") else fresh, {name: self.input}))
        costs = [
            cost(route, usage, prices, tier=self.tier, extras=of_input | of_output)
            for usage, of_input in inputs
            for of_output in [{}, *({name: output} for name in self.dear_output)]
        ]
        return max((usd for usd in costs if usd is not None), default=None)


class PromptCounts:
    """What the provider counted for the last few prompts, which the next ones mostly repeat."""

    def __init__(self) -> None:
        self._counted: deque[tuple[str, Counter[_Part], int]] = deque(maxlen=REMEMBERED)

    def add(self, model: str, worst: WorstCase, tokens: int) -> None:
        counted = Counter({part: n for part, n in worst.parts.items() if not part.is_deferred})
        self._counted.append((model, counted, tokens))

    def worst_case(self, model: str, body: bytes, request: object) -> WorstCase:
        """From a request's bytes and the JSON in them."""
        google = dig(request, "generationConfig") or dig(request, "generation_config")
        limit = max(
            *(count(request, f"max_{kind}tokens") for kind in ("", "completion_", "output_")),
            count(google, "maxOutputTokens"),
            count(google, "max_output_tokens"),
            *(count(fallback, "max_tokens") for fallback in items(request, "fallbacks")),
        )
        answers = max(
            1,
            count(request, "n"),
            count(google, "candidateCount"),
            count(google, "candidate_count"),
        )
        parts = Counter(_parts(request))
        known = [(earlier, tokens) for name, earlier, tokens in self._counted if name == model]
        prompt = min(
            tokens + sum(part.most_tokens * times for part, times in (parts - earlier).items())
            for earlier, tokens in [(Counter[_Part](), 0), *known]
        )
        continues = any(dig(request, *path) for path in _STORED) or any(
            dig(item, "type") == "item_reference" for item in items(request, "input")
        )
        dear_input = {
            "cache_write_1h_tokens": b'"1h"' in body,
            "input_audio_tokens": any(part.has_audio for part in parts),
        }
        # A model that draws does so unasked.
        wanted = f"{model} {dig(request, 'modalities')} {dig(google, 'responseModalities')}"
        return WorstCase(
            parts=parts,
            input=prompt + (STORED_INPUT_TOKENS if continues else ADDED_INPUT_TOKENS),
            limit=limit or None,
            beyond_limit=UNSTATED_OUTPUT_TOKENS if maker_of(model) == "xai" else 0,
            answers=answers,
            tier=tier_of(request),
            dear_input=tuple(name for name, may_be in dear_input.items() if may_be),
            dear_output=tuple(
                f"output_{kind}_tokens" for kind in ("audio", "image") if kind in wanted.lower()
            ),
            fallbacks=_fallbacks(model, request),
            in_background=dig(request, "background") is True,
        )


def _fallbacks(model: str, request: object) -> tuple[str, ...]:
    """Anthropic's, and OpenRouter's. One that the provider is to choose is taken to be as dear."""
    if dig(request, "fallbacks") == "default":
        return (model,)
    named = [dig(fallback, "model") for fallback in items(request, "fallbacks")]
    others = [name for name in items(request, "models") if name != model]
    return tuple(name for name in named + others if isinstance(name, str))


def _parts(request: object) -> Iterator[_Part]:
    for key, value in request.items() if isinstance(request, dict) else ():
        for item in value if isinstance(value, list) else [value]:
            text = json.dumps(item, ensure_ascii=False, separators=(",", ":"))
            # No token is shorter than a byte.
            size = len(text.encode(errors="replace"))
            files = list(media_in(item)) if any(word in text for word in MENTIONED) else []
            yield _Part(
                digest=hash((key, text)),
                most_tokens=size + sum(file.most_tokens - file.size for file in files),
                has_audio=any(file.kind.startswith("audio/") for file in files),
                is_deferred=key == "tools" and '"defer_loading":true' in text,
            )
