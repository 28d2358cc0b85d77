"""The most that a model request can use, judged before it is sent."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pytest_reeval.models.apis.reader import tier_of
from pytest_reeval.models.budget import Spend
from pytest_reeval.models.images import image_tokens
from pytest_reeval.models.loose_json import count, dig
from pytest_reeval.models.prices import cost
from pytest_reeval.spec.models import Price, Route
from pytest_reeval.spec.usage import Usage

UNSTATED_OUTPUT_TOKENS = 128_000
"""The output of a request that sets no limit of its own."""

STORED_INPUT_TOKENS = 1_000_000
"""The input of a request that continues from something that the provider has stored."""

ADDED_INPUT_TOKENS = 2_000
"""What providers put around a prompt, such as their instructions for using tools."""

REMEMBERED = 8
"""An agent's subagents and side requests are conversations of their own."""

_STORED = ("previous_response_id", "conversation", "cachedContent", "cached_content")


class _Part(NamedTuple):
    """A field of a request, or one item of a field that is a list."""

    digest: int
    most_tokens: int


@dataclass(frozen=True)
class WorstCase:
    parts: Counter[_Part]
    input: int

    limit: int | None
    """On the output of each answer, if the request states one."""

    answers: int
    tier: Mapping[str, str]
    caches_for_an_hour: bool

    @property
    def output(self) -> int:
        return self.limit or UNSTATED_OUTPUT_TOKENS

    def spend(self, route: Route, prices: Mapping[str, Price], limit: int) -> Spend:
        """With this limit on the output. Input is dearest either fresh or written to the cache."""
        output = limit * self.answers
        fresh = Usage(input=self.input, output=output)
        cached = Usage(cache_write=self.input, output=output)
        extras = {"cache_write_1h_tokens": self.input} if self.caches_for_an_hour else {}
        if (usd := cost(route, fresh, prices, tier=self.tier)) is not None:
            usd = max(usd, cost(route, cached, prices, tier=self.tier, extras=extras) or 0)
        return Spend.of(usd, fresh.total, output)


class PromptCounts:
    """What the provider counted for the last few prompts, which the next ones mostly repeat."""

    def __init__(self) -> None:
        self._counted: deque[tuple[str, Counter[_Part], int]] = deque(maxlen=REMEMBERED)

    def add(self, model: str, worst: WorstCase, tokens: int) -> None:
        self._counted.append((model, worst.parts, tokens))

    def worst_case(self, model: str, body: bytes, request: object) -> WorstCase:
        """From a request's bytes and the JSON in them."""
        google = dig(request, "generationConfig") or dig(request, "generation_config")
        limit = max(
            *(count(request, f"max_{kind}tokens") for kind in ("", "completion_", "output_")),
            count(google, "maxOutputTokens"),
            count(google, "max_output_tokens"),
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
        continues = any(dig(request, key) for key in _STORED)
        return WorstCase(
            parts=parts,
            input=prompt + (STORED_INPUT_TOKENS if continues else ADDED_INPUT_TOKENS),
            limit=limit or None,
            answers=answers,
            tier=tier_of(request),
            caches_for_an_hour=b'"1h"' in body,
        )


def _parts(request: object) -> Iterator[_Part]:
    for key, value in request.items() if isinstance(request, dict) else ():
        for item in value if isinstance(value, list) else [value]:
            text = json.dumps(item, ensure_ascii=False, separators=(",", ":"))
            # No token is shorter than a byte.
            size = len(text.encode(errors="replace"))
            for data, tokens in image_tokens(item) if "image/" in text else ():
                size += tokens - len(data)
            yield _Part(hash((key, text)), size)
