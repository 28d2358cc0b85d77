"""Read the cost that gateways and xAI state in a reply, which is more exact than a price list."""

from __future__ import annotations

from pytest_reeval.models.loose_json import dig, items

TICKS_PER_DOLLAR = 10**10
"""xAI counts money in ticks."""

MAX_DOLLARS = 10_000
"""No single reply costs this much, so a larger number must be in another unit."""


def stated_cost(event: object) -> float | None:
    """Return the dollars stated in a whole reply or one event of a stream, in any API's format."""
    choices = items(event, "choices")
    holders = [event, dig(event, "response")]
    holders += [dig(choice, key) for choice in choices for key in ("message", "delta")]
    for holder in holders:
        # Vercel's market cost is right even when the user's own provider key is charged.
        gateway = dig(holder, "provider_metadata", "gateway")
        cost = _dollars(dig(gateway, "marketCost")) or _dollars(dig(gateway, "cost"))
        if (cost := cost or _in_usage(dig(holder, "usage"))) is not None:
            return cost
    return None


def _in_usage(usage: object) -> float | None:
    if not isinstance(usage, dict):
        return None
    cost = _dollars(dig(usage, "cost", "total_cost") or usage.get("cost"))
    if usage.get("is_byok"):
        # With the user's own key, `cost` is only the gateway's fee, and the provider bills too.
        upstream = _dollars(dig(usage, "cost_details", "upstream_inference_cost"))
        return (cost or 0) + upstream if upstream else _dollars(usage.get("market_cost")) or None
    # A proxy states 0 for a model whose price it lacks, so only a gateway's 0 means free.
    if cost or usage.get("is_byok") is False:
        return cost
    return _dollars(usage.get("cost_in_usd_ticks"), TICKS_PER_DOLLAR) or None


def _dollars(value: object, per_dollar: int = 1) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        dollars = float(value) / per_dollar
    except (ValueError, OverflowError):
        return None
    return dollars if 0 <= dollars < MAX_DOLLARS else None
