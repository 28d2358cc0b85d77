"""The most that a model request can use, judged before it is sent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pytest_reeval.egress.loose_json import count, dig
from pytest_reeval.egress.pricing import cost
from pytest_reeval.egress.replies import tier_of
from pytest_reeval.spec.models import Price, Route
from pytest_reeval.spec.usage import Usage

UNSTATED_OUTPUT_TOKENS = 128_000
"""The output of a request that sets no limit of its own."""

STORED_INPUT_TOKENS = 1_000_000
"""The input of a request that continues from something that the provider has stored."""

ADDED_INPUT_TOKENS = 2_000
"""What providers put around a prompt, such as their instructions for using tools."""


@dataclass(frozen=True)
class WorstCase:
    input: int
    output: int
    tier: Mapping[str, str]
    caches_for_an_hour: bool

    @classmethod
    def of(cls, body: bytes, request: object) -> Self:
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
        stored = ("previous_response_id", "conversation", "cachedContent", "cached_content")
        continues = any(dig(request, key) for key in stored)
        return cls(
            # No token is shorter than a byte.
            input=len(body) + (STORED_INPUT_TOKENS if continues else ADDED_INPUT_TOKENS),
            output=(limit or UNSTATED_OUTPUT_TOKENS) * answers,
            tier=tier_of(request),
            caches_for_an_hour=b'"1h"' in body,
        )

    def spend(self, route: Route, prices: Mapping[str, Price]) -> tuple[int, float]:
        """Tokens and dollars. Input is dearest either fresh or written to the cache."""
        fresh = Usage(input=self.input, output=self.output)
        cached = Usage(cache_write=self.input, output=self.output)
        extras = {"cache_write_1h_tokens": self.input} if self.caches_for_an_hour else {}
        return fresh.total, max(
            cost(route, fresh, prices, tier=self.tier) or 0,
            cost(route, cached, prices, tier=self.tier, extras=extras) or 0,
        )
