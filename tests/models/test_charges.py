"""What a reply costs, where that is more than its tokens at one model's rates."""

import json

import pytest
from anthropic.types.beta import BetaFallbackBlock, BetaUsage
from google.genai.types import GenerateContentResponse
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.meter import Meter
from pytest_reeval.spec.models import Price, Route

from ..seeded import seeded
from .test_replies import damaged, valid

SONNET, OPUS, HAIKU = "claude-sonnet-4-5", "claude-opus-4-8", "claude-haiku-4-5"


async def charged(api, model, reply, prices={}):  # noqa: B006
    """A list is sent as a stream."""
    route = Route(api=api, provider=api, model=model, base_url="", key_variable="K")
    async with Meter(prices=prices).request(route, b"{}") as tracker:
        if isinstance(reply, dict):
            tracker.begin(200, {})
            tracker.feed(json.dumps(reply).encode())
        else:
            tracker.begin(200, {"content-type": "text/event-stream"})
            tracker.feed("".join(f"data: {json.dumps(event)}\n\n" for event in reply).encode())
    return tracker.call


def dollars(millionths):
    return pytest.approx(millionths / 1e6)


def iteration(kind, input, output, **more):
    cache = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    return {"type": kind, "input_tokens": input, "output_tokens": output, **cache, **more}


def claude(*iterations, **more):
    usage = {"input_tokens": 200, "output_tokens": 10, "iterations": list(iterations)}
    return {"model": SONNET, "content": [], "usage": valid(BetaUsage, usage), **more}


ANSWER = iteration("message", 200, 10)
ADVISED = claude(iteration("advisor_message", 3000, 100, model=OPUS), ANSWER)


async def test_compaction_is_charged():
    hour = {"ephemeral_1h_input_tokens": 50_000, "ephemeral_5m_input_tokens": 0}
    cache = {"cache_creation_input_tokens": 50_000, "cache_creation": hour}
    call = await charged(
        "anthropic", SONNET, claude(iteration("compaction", 100, 120, **cache), ANSWER)
    )
    assert call.usage == Usage(input=300, output=130, cache_write=50_000)
    assert call.cost_usd == dollars(300 * 3 + 130 * 15 + 50_000 * 6)


async def test_prompts_are_not_added_up_to_the_rate_of_a_long_one():
    call = await charged("anthropic", SONNET, claude(*[iteration("message", 150_000, 1)] * 2))
    assert call.cost_usd == dollars(300_000 * 3 + 2 * 15)


@pytest.mark.parametrize(
    ("prices", "own"), [({}, 200 * 3 + 10 * 15), ({SONNET: Price(input=1, output=1)}, 210)]
)
async def test_an_advisor_is_charged_at_its_own_rates_and_has_not_answered(prices, own):
    call = await charged("anthropic", SONNET, ADVISED, prices)
    assert call.cost_usd == dollars(own + 3000 * 5 + 100 * 25)
    assert call.model == SONNET


def fallen_back(category, written):
    trigger = {"type": "refusal", "category": category}
    block = {"type": "fallback", "from": {"model": SONNET}, "to": {"model": HAIKU}}
    block = valid(BetaFallbackBlock, block | {"trigger": trigger})
    answer = iteration("fallback_message", 200, 10, model=HAIKU)
    whole = claude(iteration("message", 1000, written), answer)
    return [
        {"type": "message_start", "message": {"model": SONNET, "usage": {"input_tokens": 1000}}},
        {"type": "content_block_start", "content_block": block},
        {"type": "message_delta", "delta": {}, "usage": whole["usage"]},
        {"type": "message_stop"},
    ]


@pytest.mark.parametrize(
    ("category", "written", "refusal"), [("cyber", 0, 0), ("bio", 0, 3000), ("cyber", 4, 3060)]
)
async def test_a_fallback_has_answered_and_only_some_refusals_are_billed(
    category, written, refusal
):
    call = await charged("anthropic", SONNET, fallen_back(category, written))
    assert (call.asked, call.model, call.usage.input) == (SONNET, HAIKU, 1200)
    assert call.cost_usd == dollars(refusal + 200 * 1 + 10 * 5)


async def test_searches_and_inference_in_one_country_cost_more():
    usage = {"input_tokens": 1000, "output_tokens": 0}
    searched = usage | {"server_tool_use": {"web_search_requests": 2}}
    assert (await charged("anthropic", OPUS, {"usage": searched})).cost_usd == dollars(25_000)
    at_home = usage | {"inference_geo": "us"}
    assert (await charged("anthropic", OPUS, {"usage": at_home})).cost_usd == dollars(5500)


TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100}
AT_GPT_5S_RATES = 1000 * 1.25 + 100 * 10
UPSTREAM = {"cost_details": {"upstream_inference_cost": 0.4}}


@pytest.mark.parametrize(
    ("said", "cost"),
    [
        ({"cost": 0.5, "is_byok": False, **UPSTREAM}, 0.5),
        ({"cost": 0.02, "is_byok": True, **UPSTREAM}, 0.42),
        ({"cost": 0, "is_byok": True, "market_cost": 0.3}, 0.3),
        ({"cost": 0, "is_byok": False}, 0),
        ({"cost": {"total_cost": 0.7}}, 0.7),
        ({"cost_in_usd_ticks": 37_000_000}, 0.0037),
        *(({"cost": odd}, AT_GPT_5S_RATES / 1e6) for odd in (0, -1, "nan", True, 10**400)),
        ({"cost": 0.0001, "is_byok": True}, AT_GPT_5S_RATES / 1e6),
    ],
)
async def test_a_stated_cost_is_believed(said, cost):
    whole = {"choices": [{"finish_reason": "stop"}], "usage": TOKENS | said}
    for reply in (whole, [whole], [{"type": "response.completed", "response": whole}]):
        assert (await charged("openai", "gpt-5", reply)).cost_usd == pytest.approx(cost)


async def test_a_stated_cost_needs_no_price_and_beats_the_users():
    metadata = {"provider_metadata": {"gateway": {"cost": "0", "marketCost": "0.25"}}}
    reply = {"usage": {"input_tokens": 1, "output_tokens": 1}, **metadata}
    for prices in ({}, {"new": Price(input=1, output=1)}):
        assert (await charged("anthropic", "new", reply, prices)).cost_usd == 0.25


async def test_an_error_that_states_its_cost_is_no_estimate():
    last = {"error": {"message": "Lost."}, "usage": TOKENS | {"cost": 0.5}}
    call = await charged("openai", "gpt-5", [{"choices": [{"delta": {"content": "a"}}]}, last])
    assert (call.cost_usd, call.estimate_usd, bool(call.error)) == (0.5, None, True)


@pytest.mark.parametrize("name", ["cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"])
async def test_other_servers_have_other_names_for_cached_tokens(name):
    call = await charged("openai", "gpt-5", {"usage": TOKENS | {name: 400}})
    assert call.usage == Usage(input=600, output=100, cache_read=400)


async def test_openai_charges_more_for_audio():
    details = {
        "prompt_tokens_details": {"audio_tokens": 800},
        "completion_tokens_details": {"audio_tokens": 90},
    }
    call = await charged("openai", "gpt-audio", {"usage": TOKENS | details})
    assert call.cost_usd == dollars(200 * 2.5 + 800 * 32 + 10 * 10 + 90 * 64)


SEARCH = {"type": "web_search_call", "action": {"type": "search"}}
DRAWING = {"type": "image_generation_call", "quality": "high", "size": "1024x1536"}
TOOLS = [
    ({"output": [SEARCH, SEARCH, SEARCH | {"action": {"type": "open_page"}}]}, 20_000),
    ({"output": [SEARCH], "tool_usage": {"web_search": {"num_requests": 3}}}, 30_000),
    ({"output": [{"type": "file_search_call"}]}, 2500),
    ({"output": [DRAWING]}, 6240 * 40),
    (
        {
            "output": [DRAWING],
            "tools": [{"type": "image_generation", "model": "gpt-image-2"}],
            "tool_usage": {"image_gen": {"input_tokens": 10, "output_tokens": 1000}},
        },
        10 * 5 + 1000 * 30,
    ),
]


@pytest.mark.parametrize(("used", "more"), TOOLS)
async def test_openais_own_tools_are_charged(used, more):
    call = await charged("openai", "gpt-5", {"usage": TOKENS, **used})
    assert call.cost_usd == dollars(AT_GPT_5S_RATES + more)


@pytest.mark.parametrize("reply", [{"output": "Found it."}, {"encrypted_output": "a2V5"}])
async def test_the_search_that_codex_calls_is_charged_by_the_call(reply):
    call = await charged("openai", "gpt-5", reply)
    assert (call.cost_usd, call.usage, call.error) == (0.01, Usage(), None)


def gemini(model, queries=(), **counts):
    candidate = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": list(queries)}}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, **counts}
    reply = {"modelVersion": model, "candidates": [candidate], "usageMetadata": usage}
    return valid(GenerateContentResponse, reply)


def of(modality, tokens):
    return [{"modality": modality, "tokenCount": tokens}]


@pytest.mark.parametrize(
    ("model", "fees"), [("gemini-2.5-flash", 35_000), ("gemini-3-pro-preview", 2 * 14_000)]
)
async def test_gemini_charges_for_grounding_by_the_prompt_or_by_the_query(model, fees):
    plain = await charged("google", model, gemini(model))
    grounded = await charged("google", model, [gemini(model, ["a", "", "b"]), gemini(model, ["a"])])
    assert grounded.cost_usd - plain.cost_usd == dollars(fees)


HEARD = {"promptTokensDetails": of("AUDIO", 600)}
CACHED = {"cachedContentTokenCount": 200, "cacheTokensDetails": of("AUDIO", 200)}


@pytest.mark.parametrize(
    ("model", "counts", "cost"),
    [
        ("gemini-2.5-flash-image", {"candidatesTokensDetails": of("IMAGE", 90)}, 300 + 25 + 2700),
        ("gemini-2.0-flash", HEARD, 400 * 0.1 + 600 * 0.7 + 40),
        ("gemini-2.0-flash", HEARD | CACHED, 400 * 0.1 + 400 * 0.7 + 200 * 0.175 + 40),
        ("gemini-2.0-flash", HEARD | {"cachedContentTokenCount": 200}, 20 + 5 + 420 + 40),
        ("gemini-2.0-flash", {"promptTokensDetails": of("AUDIO", 5000)}, 100 + 40),
    ],
)
async def test_gemini_has_rates_for_images_and_audio(model, counts, cost):
    assert (await charged("google", model, gemini(model, **counts))).cost_usd == dollars(cost)


RICH = [
    ("anthropic", SONNET, [{"type": "message_stop", **ADVISED}]),
    ("anthropic", SONNET, fallen_back("cyber", 0)),
    ("openai", "gpt-5", [{"type": "response.completed", "usage": TOKENS, **TOOLS[-1][0]}]),
    ("google", "gemini-2.0-flash", [gemini("gemini-2.0-flash", ["a"], **HEARD, **CACHED)]),
]


@seeded(200)
@given(st.one_of(st.tuples(st.just(api), st.just(m), damaged(events)) for api, m, events in RICH))
async def test_an_odd_reply_is_always_charged_something_possible(case):
    call = await charged(*case)
    assert 0 <= (call.estimate_usd if call.cost_usd is None else call.cost_usd) < 1000
