from dataclasses import replace

import pytest

from pytest_reeval.models.prices import cost, has_price
from pytest_reeval.spec.models import Price, Route
from pytest_reeval.spec.usage import Usage

SONNET = Route(
    api="anthropic", provider="anthropic", model="claude-sonnet-4-5", base_url="", key_variable="K"
)
UNKNOWN = replace(SONNET, model="home-made")
USAGE = Usage(input=1000, output=100, cache_read=10_000, cache_write=2000, reasoning=50)
AT_SONNETS_RATES = (1000 * 3 + 100 * 15 + 10_000 * 0.3 + 2000 * 3.75) / 1e6


def test_each_kind_of_token_has_its_own_rate():
    assert cost(SONNET, USAGE, {}) == pytest.approx(AT_SONNETS_RATES)


def test_long_caching_and_searches_cost_more():
    extras = {"cache_write_1h_tokens": 2000, "web_searches": 2}
    more = 2000 * (6 - 3.75) / 1e6 + 0.02
    assert cost(SONNET, USAGE, {}, extras=extras) == pytest.approx(AT_SONNETS_RATES + more)


def test_a_faster_tier_costs_more():
    route = replace(SONNET, provider="openai", model="gpt-5")
    assert cost(route, USAGE, {}, tier={"service_tier": "priority"}) > cost(route, USAGE, {})


def test_the_served_model_is_priced_or_else_the_one_asked_for():
    assert cost(UNKNOWN, USAGE, {}, served=SONNET.model) == pytest.approx(AT_SONNETS_RATES)
    assert cost(SONNET, USAGE, {}, served="home-made") == pytest.approx(AT_SONNETS_RATES)
    assert cost(SONNET, USAGE, {}, served="claude-haiku-4-5") < AT_SONNETS_RATES / 2


def test_vercel_charges_what_the_maker_does():
    route = replace(SONNET, gateway="vercel", model="anthropic/claude-sonnet-4.5")
    assert cost(route, USAGE, {}) == pytest.approx(AT_SONNETS_RATES)


@pytest.mark.parametrize("route", [UNKNOWN, replace(SONNET, provider="ollama")])
def test_an_unknown_price_is_none(route):
    assert cost(route, USAGE, {}) is None
    assert not has_price(route, {})


@pytest.mark.parametrize("name", ["claude-sonnet-4-5", "anthropic/claude-sonnet-4-5"])
def test_the_users_price_wins_and_cached_tokens_default_to_its_input_rate(name):
    prices = {name: Price(input=1, output=10, cache_read=0)}
    assert cost(SONNET, USAGE, prices) == pytest.approx((1000 + 1000 + 0 + 2000) / 1e6)


def test_a_free_model_has_a_price():
    assert has_price(UNKNOWN, {"home-made": Price(input=0, output=0)})
