"""What tokens cost: by the user's own price, or else by the list that genai-prices ships."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping

from pytest_reeval.spec.models import Price, Route
from pytest_reeval.spec.usage import Usage


def has_price(route: Route, prices: Mapping[str, Price]) -> bool:
    """The first call that needs the price list blocks while it loads."""
    return route.is_metered and cost(route, Usage(), prices) is not None


async def load_prices(route: Route, prices: Mapping[str, Price]) -> None:
    """Make sure that `cost` will not block for this route."""
    if not _stated(route, route.model, prices) and not _load_list.cache_info().currsize:
        await asyncio.to_thread(_load_list)


@functools.cache
def _load_list() -> None:
    _listed_cost("anthropic", "", Usage(), {}, {})


def cost(
    route: Route,
    usage: Usage,
    prices: Mapping[str, Price],
    *,
    served: str | None = None,
    extras: Mapping[str, int] = {},
    tier: Mapping[str, str] = {},
) -> float | None:
    """Dollars, or None if neither the model that was asked for nor the one served has a price."""
    served = served or route.model
    if price := _stated(route, route.model, prices) or _stated(route, served, prices):
        return _stated_cost(price, usage)
    for name in (served, route.model):
        # Vercel names a model "maker/model", and charges what its maker does.
        model = name.split("/", 1)[-1] if route.gateway == "vercel" else name
        if (dollars := _listed_cost(route.provider, model, usage, extras, tier)) is not None:
            return dollars
    return None


def _stated(route: Route, model: str, prices: Mapping[str, Price]) -> Price | None:
    return prices.get(model) or prices.get(f"{route.provider}/{model}")


def _stated_cost(price: Price, usage: Usage) -> float:
    return (
        usage.input * price.input
        + usage.output * price.output
        + usage.cache_read * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write * (price.input if price.cache_write is None else price.cache_write)
    ) / 1_000_000


def _listed_cost(
    provider: str, model: str, usage: Usage, extras: Mapping[str, int], tier: Mapping[str, str]
) -> float | None:
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input + usage.cache_read + usage.cache_write,
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        output_reasoning_tokens=usage.reasoning,
        **extras,
    )
    try:
        found = genai_prices.calc_price(counts, model, provider_id=provider, price_context=tier)
    except LookupError:
        return None
    return float(found.total_price)
