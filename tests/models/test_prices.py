from dataclasses import replace

import pytest

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.prices import ALIASES, cost, has_price
from pytest_reeval.spec.models import Price, Route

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


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("openai", "claude-sonnet-4-5"),
        ("openai", "anthropic/claude-sonnet-4.5"),
        ("company", "claude-sonnet-4-5"),
        ("anthropic", "claude-sonnet-4-5[1m]"),
        ("openai", "global.anthropic.claude-sonnet-4-5-20250929-v1:0"),
    ],
)
def test_a_model_on_another_server_costs_what_its_maker_charges(provider, model):
    route = replace(SONNET, provider=provider, model=model, base_url="http://localhost:4000")
    assert cost(route, USAGE, {}) == pytest.approx(AT_SONNETS_RATES)


def test_a_known_server_has_its_own_prices():
    named = replace(SONNET, provider="groq", model="llama-3.3-70b-versatile")
    by_address = replace(named, provider="openai", base_url="https://api.groq.com/openai")
    assert cost(by_address, USAGE, {}) == cost(named, USAGE, {}) > 0


def test_a_local_copy_of_an_open_model_has_no_price():
    assert not has_price(replace(SONNET, provider="openai", model="deepseek-r1:8b"), {})


@pytest.mark.parametrize(
    ("provider", "alias"),
    [(provider, alias) for provider in ALIASES for alias in ALIASES[provider]]
    + [("anthropic", "opus[1m]")],
)
def test_an_agents_alias_has_a_price(provider, alias):
    assert cost(replace(SONNET, provider=provider, model=alias), USAGE, {}) > 0


def test_the_users_price_for_the_model_that_answered_wins():
    prices = {SONNET.model: Price(input=1, output=1), "other": Price(input=0, output=0)}
    assert cost(SONNET, USAGE, prices, served="other") == 0
