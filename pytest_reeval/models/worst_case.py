"""Work out the most that a model request can use, before it is sent."""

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
from pytest_reeval.models.media import MEDIA_MARKERS, media_in
from pytest_reeval.models.prices import cost
from pytest_reeval.models.routing import maker_of
from pytest_reeval.spec.models import Price, Route

UNSTATED_OUTPUT_TOKENS = 128_000
"""The output that is assumed for a request that sets no limit of its own."""

STORED_INPUT_TOKENS = 1_000_000
"""The input that is assumed for a request that continues from what the provider has stored."""

ADDED_INPUT_TOKENS = 2_000
"""Room for what providers add to a prompt, such as their instructions for using tools."""

REMEMBERED_PROMPTS = 8
"""Several are kept because an agent's subagents and side requests have prompts of their own."""

_STORED_INPUT_FIELDS = [
    *(["previous_response_id"], ["conversation"], ["prompt", "id"]),
    *(["cachedContent"], ["cached_content"], ["thread", "previous_message_id"]),
]


class _Part(NamedTuple):
    """A field of a request, or one item of a field that is a list."""

    digest: int
    max_tokens: int
    has_audio: bool

    is_deferred: bool
    """Whether this is a deferred tool.

    The provider counts one only after it is loaded, which any later request can do, so an earlier
    count does not cover it.
    """


@dataclass(frozen=True)
class WorstCase:
    """Upper bounds on what one request can use."""

    parts: Counter[_Part]
    input: int

    limit: int | None
    """The limit on the output of each answer, if the request states one."""

    beyond_limit: int
    """The output that the limit does not cover. xAI's leaves out reasoning and tool calls."""

    answers: int
    tier: Mapping[str, str]

    premium_inputs: tuple[str, ...]
    premium_outputs: tuple[str, ...]
    """The kinds of token with a rate of their own that may occur, as the price list names them."""

    fallbacks: tuple[str, ...]
    """The models that the provider may run after the one that is asked for."""

    in_background: bool
    """Whether the model goes on working after a reply that only says that it has begun."""

    @property
    def output(self) -> int:
        return self.limit or UNSTATED_OUTPUT_TOKENS

    def spend(self, route: Route, prices: Mapping[str, Price], limit: int) -> Spend:
        """Return the most that the request can spend if its output is limited to `limit`."""
        output = (limit + self.beyond_limit) * self.answers
        usd = self._highest_cost(route, prices, output)
        total = Spend.of(usd, self.input + output, output)
        for model in self.fallbacks:
            more = self._highest_cost(replace(route, model=model), prices, output) or usd
            total = total.plus(Spend.of(more, self.input + output, output))
        return total

    def _highest_cost(self, route: Route, prices: Mapping[str, Price], output: int) -> float | None:
        """Price every way in which the tokens could be counted, and return the highest cost."""
        fresh = Usage(input=self.input, output=output)
        cached = Usage(cache_write=self.input, output=output)
        inputs: list[tuple[Usage, dict[str, int]]] = [(fresh, {}), (cached, {})]
        for name in self.premium_inputs:
            inputs.append((cached if name.startswith("cache") else fresh, {name: self.input}))
        costs = [
            cost(route, usage, prices, tier=self.tier, extras=of_input | of_output)
            for usage, of_input in inputs
            for of_output in [{}, *({name: output} for name in self.premium_outputs)]
        ]
        return max((usd for usd in costs if usd is not None), default=None)


class PromptCounts:
    """Remembers how many tokens the provider counted for the last few prompts.

    A prompt mostly repeats an earlier one, so only its new parts need the loose bound of a token
    for each byte.
    """

    def __init__(self) -> None:
        self._counted: deque[tuple[str, Counter[_Part], int]] = deque(maxlen=REMEMBERED_PROMPTS)

    def add(self, model: str, worst: WorstCase, tokens: int) -> None:
        counted = Counter({part: n for part, n in worst.parts.items() if not part.is_deferred})
        self._counted.append((model, counted, tokens))

    def worst_case(self, model: str, body: bytes, request: object) -> WorstCase:
        """Return the worst case of a request, given its bytes and their parsed JSON."""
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
            tokens + sum(part.max_tokens * times for part, times in (parts - earlier).items())
            for earlier, tokens in [(Counter[_Part](), 0), *known]
        )
        continues = any(dig(request, *path) for path in _STORED_INPUT_FIELDS) or any(
            dig(item, "type") == "item_reference" for item in items(request, "input")
        )
        premium_inputs = {
            "cache_write_1h_tokens": b'"1h"' in body,
            "input_audio_tokens": any(part.has_audio for part in parts),
        }
        # An image model draws without being asked to, so its name is searched too.
        wanted = f"{model} {dig(request, 'modalities')} {dig(google, 'responseModalities')}"
        return WorstCase(
            parts=parts,
            input=prompt + (STORED_INPUT_TOKENS if continues else ADDED_INPUT_TOKENS),
            limit=limit or None,
            beyond_limit=UNSTATED_OUTPUT_TOKENS if maker_of(model) == "xai" else 0,
            answers=answers,
            tier=tier_of(request),
            premium_inputs=tuple(name for name, may_be in premium_inputs.items() if may_be),
            premium_outputs=tuple(
                f"output_{kind}_tokens" for kind in ("audio", "image") if kind in wanted.lower()
            ),
            fallbacks=_fallbacks(model, request),
            in_background=dig(request, "background") is True,
        )


def _fallbacks(model: str, request: object) -> tuple[str, ...]:
    """Return the fallback models of a request to Anthropic or OpenRouter.

    A fallback that the provider chooses is assumed to cost as much as the model itself.
    """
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
            files = list(media_in(item)) if any(word in text for word in MEDIA_MARKERS) else []
            yield _Part(
                digest=hash((key, text)),
                max_tokens=size + sum(file.max_tokens - file.size for file in files),
                has_audio=any(file.kind.startswith("audio/") for file in files),
                is_deferred=key == "tools" and '"defer_loading":true' in text,
            )
