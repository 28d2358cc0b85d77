"""Price tokens by the user's own prices, or else by the list that genai-prices ships."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from pytest_reeval.common import default_models
from pytest_reeval.common.usage import Usage
from pytest_reeval.models.clouds.routes import adapter_for
from pytest_reeval.models.routing import LOCAL_SERVERS, PROVIDERS, maker_of
from pytest_reeval.spec.models import Price, Route

ALIASES = {
    "anthropic": {
        "haiku": "claude-haiku-5-5",
        "sonnet": default_models.CLAUDE,
        **dict.fromkeys(("opus", "opusplan", "default"), "claude-opus-5-6"),
        **dict.fromkeys(("fable", "best"), "claude-fable-5-2"),
    },
    "google": {
        "flash-lite": "gemini-flash-lite-latest",
        "flash": "gemini-flash-latest",
        **dict.fromkeys(("pro", "auto"), "gemini-pro-latest"),
    },
}
"""The short names that the providers' own agents accept for a model.

An agent's requests name the real model, so these serve mostly to tell in advance that there will be
a price.
"""

US_ONLY_RATE = 1.1
"""Anthropic multiplies its prices by this for inference that stays in the United States."""

_BEDROCK_NAME = re.compile(r"([a-z]+\.)?(anthropic|openai|amazon)\.")
_DOLLARS = re.compile(r"[0-9]{1,4}(\.[0-9]+)?(e-[0-9]+)?")

_real_models: dict[tuple[str, str], str] = {}
"""For a server and one of its aliases, the first model with a price that a reply has named."""


def may_be_alias(route: Route) -> bool:
    """Return whether a route's name may be its server's own for a model that has a price."""
    if route.is_login:
        return False  # Asking the server would take a request of our own, which a token is not for.
    is_local = LOCAL_SERVERS.match(route.provider)
    return route.is_own_server and route.api in ("anthropic", "openai", "google") and not is_local


def is_listed(route: Route, model: str) -> bool:
    """Return whether the price list has a model that answers on a route."""
    return _find(route.provider, route.base_url, model) is not None


def learn_alias(route: Route, served: str | None) -> None:
    """Note which model answered, if only that one has a price."""
    if (
        served
        and may_be_alias(route)
        and not is_listed(route, route.model)
        and is_listed(route, served)
    ):
        _real_models.setdefault((route.base_url, route.model), served)


def real_model(route: Route) -> str:
    """Return the model that a route's name is known to stand for, or else the name itself."""
    return _real_models.get((route.base_url, route.model), route.model)


def expected_model(route: Route) -> str:
    """Return the model that should answer. A maker's own name promises that model and no other."""
    is_makers_name = maker_of(route.model) and re.search(r"\d", route.model)
    return route.model if is_makers_name else real_model(route)


def read_gateway_headers(
    route: Route, headers: Mapping[str, str], named: str | None, prices: Mapping[str, Price]
) -> tuple[str | None, float | None]:
    """Return the model that answered, and the cost if a header states it. This learns an alias.

    `named` is the model in the reply's body, where LiteLLM repeats the alias that was asked for.
    """
    behind = headers.get("x-litellm-model-name")
    if behind and named in (None, route.model) and is_listed(route, behind):
        # LiteLLM puts a provider before every name.
        named = behind.partition("/")[2] if behind.partition("/")[0] in PROVIDERS else behind
    learn_alias(route, named)
    # A stream's head comes before its cost is known, so the user's price must apply to all replies.
    stated = headers.get("x-litellm-response-cost", "")
    if _stated(route, route.model, prices) or not _DOLLARS.fullmatch(stated):
        return named, None
    # It states 0 for a model whose price it lacks.
    return named, float(stated) or None


def has_price(route: Route, prices: Mapping[str, Price]) -> bool:
    """Return whether calls on a route can be priced. This may block while the price list loads."""
    return route.is_metered and cost(route, Usage(), prices) is not None


def cost(
    route: Route,
    usage: Usage,
    prices: Mapping[str, Price],
    *,
    served: str | None = None,
    extras: Mapping[str, int] = {},
    tier: Mapping[str, str] = {},
) -> float | None:
    """Return the cost in dollars, or None if neither the asked nor the served model has a price.

    `extras` counts what has a rate of its own, such as searches, and `tier` is the level of
    service.
    """
    names = dict.fromkeys((served or route.model, route.model, real_model(route)))
    for name in names:
        if price := _stated(route, name, prices):
            return _stated_cost(price, usage)
    rate = US_ONLY_RATE if tier.get("inference_geo") == "us" else 1
    if route.cloud:
        cloud, asked, served = adapter_for(route.cloud), full_name(route), full_name(route, served)
        names = dict.fromkeys(cloud.price_names(asked, served))
        rate = max(rate, cloud.price_factor(served))
    for name in names:
        if listed := _find(route.provider, route.base_url, name):
            return rate * _listed_cost(*listed, usage, extras, tier)
    return None


def full_name(route: Route, name: str | None = None) -> str:
    """Return the model that one of an agent's short names means, by default the route's."""
    name = (name or route.model).removesuffix("[1m]")
    return ALIASES.get(route.api, {}).get(name, name)


def _stated(route: Route, model: str, prices: Mapping[str, Price]) -> Price | None:
    bare = model.removeprefix(f"{route.provider}/") if route.is_own_server else model
    maker = route.api if route.cloud else route.provider
    return prices.get(model) or prices.get(f"{maker}/{model}") or prices.get(bare)


def _stated_cost(price: Price, usage: Usage) -> float:
    return (
        usage.input * price.input
        + usage.output * price.output
        + usage.cache_read * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write * (price.input if price.cache_write is None else price.cache_write)
    ) / 1_000_000


@functools.lru_cache(maxsize=256)
def _find(provider: str, base_url: str, model: str) -> tuple[str, str] | None:
    """Return the provider and the model name under which the price list has a model."""
    import genai_prices

    for name, seller in _searches(provider, base_url, model.removesuffix("[1m]")):
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(), name, **seller)  # type: ignore[call-overload]
            return found.provider.id, name
    return None


def _searches(provider: str, base_url: str, model: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the look-ups to try: by the server, by the named provider, then by the model alone."""
    bare = model.rpartition("/")[2]
    bare = ALIASES.get(provider, {}).get(bare, bare)
    for name in (model, bare):
        yield name, {"provider_api_url": base_url}
        yield name, {"provider_id": provider}
    if _BEDROCK_NAME.match(bare):
        yield bare, {"provider_id": "aws"}
    # A name with a tag, such as ":8b", is a local copy, to which the maker's price does not apply.
    elif ":" not in bare and not any(map(LOCAL_SERVERS.match, (provider, model))):
        yield bare, {}


def _listed_cost(
    provider: str, model: str, usage: Usage, extras: Mapping[str, int], tier: Mapping[str, str]
) -> float:
    import genai_prices

    def priced(extras: Mapping[str, int]) -> float:
        counts = genai_prices.Usage(
            input_tokens=usage.input + usage.cache_read + usage.cache_write,
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
            output_reasoning_tokens=usage.reasoning,
            **extras,
        )
        found = genai_prices.calc_price(counts, model, provider_id=provider, price_context=tier)
        return float(found.total_price)

    try:
        return priced(extras)
    except ValueError:
        # The reply's counts by kind of token do not add up to its totals, so leave them out.
        return priced({name: n for name, n in extras.items() if not name.endswith("_tokens")})
