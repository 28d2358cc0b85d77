"""The worst case of a request that is dearer than its bytes suggest."""

import base64
import json
import zlib

import pytest

from pytest_reeval.models.media import TOKENS_PER_PAGE
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.worst_case import STORED_INPUT_TOKENS, PromptCounts
from pytest_reeval.spec.models import Route

SONNET = "claude-sonnet-4-5"


def route_to(model):
    return Route(api="openai", provider="company", model=model, base_url="", key_variable="K")


def worst_case(request, model=SONNET, counts=None):
    return (counts or PromptCounts()).worst_case(model, json.dumps(request).encode(), request)


def usd(request, model=SONNET):
    worst = worst_case(request, model)
    return worst.spend(route_to(model), {}, worst.output).usd


def test_a_model_that_draws_or_speaks_may_do_so_with_every_token():
    assert usd({"max_tokens": 100_000}, "gemini-2.5-flash-image") > 100_000 * 30 / 1e6
    assert usd({"max_tokens": 100_000}, "gpt-audio") > 100_000 * 64 / 1e6


def test_grok_may_reason_beyond_its_limit():
    assert usd({"max_tokens": 1}, "grok-4.7") > 128_000 * 6 / 1e6


def test_a_prompt_with_audio_is_reserved_at_its_rate():
    heard = {"max_tokens": 1, "messages": [{"input_audio": {"data": "A" * 100_000}}]}
    assert usd(heard, "gpt-audio") > 100_000 * 32 / 1e6


@pytest.mark.parametrize(
    ("more", "times"),
    [
        ({"fallbacks": "default"}, 2),
        ({"fallbacks": [{"model": "claude-opus-4-8"}]}, 1 + 5 / 3),
        ({"fallbacks": [{"model": SONNET, "max_tokens": 200_000}]}, 4),
        ({"models": [SONNET, "anthropic/claude-opus-4.8"]}, 1 + 5 / 3),
    ],
)
def test_each_model_that_may_run_is_reserved(more, times):
    request = {"max_tokens": 100_000}
    assert usd(request | more) == pytest.approx(times * usd(request), rel=0.01)


@pytest.mark.parametrize(
    "request_",
    [
        {"thread": {"type": "continue", "previous_message_id": "m"}},
        {"prompt": {"id": "p"}},
        {"input": [{"type": "item_reference", "id": "i"}]},
    ],
)
def test_what_the_provider_has_stored_may_be_of_any_size(request_):
    assert worst_case(request_).input > STORED_INPUT_TOKENS


def test_a_deferred_tool_may_be_loaded_at_any_time():
    counts = PromptCounts()
    request = {"tools": [{"description": "a" * 50_000, "defer_loading": True}]}
    counts.add(SONNET, worst_case(request), 10)
    assert worst_case(request, counts=counts).input > 50_000


PAGES = b"<</Type/Pages>>" + b"<</Type /Page /Parent 1 0 R>>" * 30
PACKED = b"<</Type/ObjStm/Filter/FlateDecode>>\nstream\n%b\nendstream" % zlib.compress(PAGES)


@pytest.mark.parametrize("pdf", [PAGES, PACKED, PAGES + b"\xff" * 3_000_000], ids=len)
@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"source": {"type": "base64", "media_type": "application/pdf", "data": data}},
        lambda data: {"file": {"file_data": f"data:application/pdf;base64,{data}"}},
        lambda data: {
            "inlineData": {"mimeType": "application/pdf", "data": data.replace("/", "_")}
        },
    ],
)
def test_a_pdf_is_bounded_by_its_pages(part, pdf):
    request = {"messages": [part(base64.b64encode(pdf).decode())]}
    assert worst_case(request).input // TOKENS_PER_PAGE == 30


async def test_a_response_in_the_background_is_charged_its_whole_limit():
    body = b'{"background": true, "max_output_tokens": 100000}'
    async with Meter().request(route_to("gpt-5"), body) as tracker:
        tracker.begin(200, {})
        tracker.feed(b'{"status": "queued", "output": [], "usage": null}')
    assert tracker.call.estimate_usd > 100_000 * 10 / 1e6
