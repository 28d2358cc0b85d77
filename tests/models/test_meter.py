import asyncio
import base64
import json
import struct
from contextlib import suppress
from dataclasses import replace

import pytest

from pytest_reeval.common.errors import Code
from pytest_reeval.common.usage import Usage
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.worst_case import (
    ADDED_INPUT_TOKENS,
    STORED_INPUT_TOKENS,
    UNSTATED_OUTPUT_TOKENS,
)
from pytest_reeval.spec.models import Route

SONNET = Route(
    api="anthropic", provider="anthropic", model="claude-sonnet-4-5", base_url="", key_variable="K"
)
BODY = b'{"max_tokens": 1000}'
WORST_INPUT = len("1000") + ADDED_INPUT_TOKENS
WORST = (WORST_INPUT + 1000, pytest.approx((WORST_INPUT * 3.75 + 1000 * 15) / 1e6))
EVENTS = {"Content-Type": "text/event-stream; charset=utf-8"}
START = b'data: {"type": "message_start", "message": {"usage": {"input_tokens": 7}}}\n\n'
STOP = (
    b'data: {"type": "message_delta", "usage": {"output_tokens": 3}}\n\n'
    b'data: {"type": "message_stop"}\n\n'
)


async def call(meter, status, data, headers=None, *, route=SONNET, body=BODY):
    async with meter.request(route, body) as tracker:
        tracker.begin(status, headers or {})
        tracker.feed(data)
    assert meter.calls == [tracker.call]
    return tracker.call


async def test_the_worst_case_is_reserved_and_the_real_usage_settled(budget):
    made = await call(Meter(budget), 200, START + STOP, EVENTS)
    assert (made.usage, made.error) == (Usage(input=7, output=3), None)
    assert made.cost_usd == pytest.approx((7 * 3 + 3 * 15) / 1e6)
    assert budget.reserved == [WORST]
    assert budget.settled == [(10, made.cost_usd)]


@pytest.mark.parametrize(
    ("request_", "beyond_the_body"),
    [
        ({"max_completion_tokens": 10, "n": 3}, ADDED_INPUT_TOKENS + 30),
        ({"max_output_tokens": 10, "previous_response_id": "r"}, STORED_INPUT_TOKENS + 10),
        (
            {"generationConfig": {"maxOutputTokens": 9, "candidateCount": 2}},
            ADDED_INPUT_TOKENS + 18,
        ),
        ({"max_tokens": None}, ADDED_INPUT_TOKENS + UNSTATED_OUTPUT_TOKENS),
        ({"max_tokens": -1}, ADDED_INPUT_TOKENS + UNSTATED_OUTPUT_TOKENS),
    ],
)
async def test_the_worst_case_follows_the_request(budget, request_, beyond_the_body):
    body = json.dumps(request_).encode()
    await call(Meter(budget), 200, b"{}", body=body)
    assert 0 < budget.reserved[0][0] - beyond_the_body < len(body)


async def test_caching_for_an_hour_is_reserved_at_its_rate(budget):
    body = b'{"max_tokens": 1, "cache_control": {"ttl": "1h"}}'
    await call(Meter(budget), 200, b"{}", body=body)
    assert budget.reserved[0][1] == pytest.approx(
        ((len('1{"ttl":"1h"}') + ADDED_INPUT_TOKENS) * 6 + 15) / 1e6
    )


async def test_a_call_tells_which_model_was_asked_for_and_which_answered():
    made = await call(Meter(), 200, b'{"model": "claude-haiku-4-5", "content": []}')
    assert (made.asked, made.model) == ("claude-sonnet-4-5", "claude-haiku-4-5")


async def test_an_unpriced_model_spends_tokens_only(budget):
    made = await call(Meter(budget), 200, START + STOP, EVENTS, route=replace(SONNET, model="mine"))
    assert made.cost_usd is None
    assert (budget.reserved, budget.settled) == ([(WORST[0], 0)], [(10, 0)])


async def test_a_reply_without_usage_is_unmeasured_and_estimated(budget):
    made = await call(Meter(budget), 200, b'{"content": []}')
    assert (made.usage, made.cost_usd, made.error) == (None, None, None)
    assert WORST_INPUT < budget.settled[0][0] <= WORST[0]
    assert made.estimate_usd == budget.settled[0][1]


@pytest.mark.parametrize(("seconds", "output"), [(2, 2000), (900, 64_000)])
async def test_a_cut_stream_is_charged_what_its_time_allowed(budget, seconds, output):
    meter = Meter(budget)
    async with meter.request(SONNET, b'{"max_tokens": 64000}') as tracker:
        tracker.begin(200, EVENTS)
        tracker.feed(START)
        tracker.started_at -= seconds

    assert tracker.call.usage is None
    assert tracker.call.error.message == "the provider of claude-sonnet-4-5 ended its reply early"
    assert 0 <= budget.settled[0][0] - (7 + output) < output / 2
    assert meter.cost_usd == meter.estimate_usd == budget.settled[0][1] > 0


async def test_input_is_bounded_by_the_last_count_and_what_was_added(budget):
    meter, first, added = Meter(budget), ["a" * 50_000, "b" * 50_000], "é" * 300
    for messages in (first, [*first, added], [added, "c" * 9000]):
        meter.calls.clear()
        body = json.dumps({"max_tokens": 1, "messages": messages}).encode()
        await call(meter, 200, START + STOP, EVENTS, body=body)

    bounds = [tokens - 1 - ADDED_INPUT_TOKENS for tokens, _ in budget.reserved]
    assert bounds == [100_005, 7 + 602, 7 + 9002]


def png(width, height):
    head = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)
    return base64.b64encode(head + bytes(600_000)).decode()


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"source": {"type": "base64", "media_type": "image/png", "data": data}},
        lambda data: {"image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"image_url": f"data:image/png;base64,{data}"},
        lambda data: {"inlineData": {"mimeType": "image/png", "data": data}},
    ],
)
async def test_an_image_is_bounded_by_its_pixels(budget, part):
    for data in (png(2000, 1000), "A" * 800_000):
        body = json.dumps({"max_tokens": 1, "messages": [{"content": [part(data)]}]}).encode()
        await call(Meter(budget), 200, b"{}", body=body)

    (known, _), (unreadable, _) = budget.reserved
    assert 2000 * 1000 / 416 < known - ADDED_INPUT_TOKENS < 9000
    assert unreadable > 800_000


async def test_a_budget_for_thinking_is_never_lowered(budget):
    body = b'{"max_tokens": 32000, "thinking": {"budget_tokens": 10000}}'
    await call(Meter(budget), 200, b"{}", body=body)
    assert budget.need["lowered"] == (10_512, 32_000)


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [
        (401, "invalid x-api-key", Code.KEY_REJECTED),
        (400, "API key not valid. Please pass a valid API key.", Code.KEY_REJECTED),
        (400, "Incorrect API key provided", Code.KEY_REJECTED),
        (403, "Your API key was reported as leaked.", Code.KEY_REJECTED),
        (403, "Country, region, or territory not supported", Code.PROVIDER_FAILED),
        (400, "tools.0.properties.api_key: invalid", Code.PROVIDER_FAILED),
        (404, "no such model", Code.PROVIDER_FAILED),
        (429, "this API key is over its rate limit", Code.PROVIDER_FAILED),
        (529, "Overloaded", Code.PROVIDER_FAILED),
    ],
)
async def test_a_refusal_is_told_in_the_providers_words_and_is_free(budget, status, message, code):
    made = await call(Meter(budget), status, json.dumps({"error": {"message": message}}).encode())
    assert made.error.code is code
    assert made.error.message.endswith(f"HTTP {status}: {message}")
    assert made.error.message.startswith("the API rejected K") == (code is Code.KEY_REJECTED)
    assert (made.usage, made.cost_usd, budget.settled) == (Usage(), 0, [(0, 0)])


@pytest.mark.parametrize("status", [200, 502])
async def test_a_page_in_place_of_a_reply_is_quoted_briefly(status):
    made = await call(Meter(), status, b"<h1>Sign\nin</h1>\xff" + b"x" * 10_000)
    assert made.error.code is Code.PROVIDER_FAILED
    assert "<h1>Sign in</h1>" in made.error.message
    assert len(made.error.message) < 700


async def test_a_call_is_recorded_at_its_last_event():
    meter = Meter()
    async with meter.request(SONNET, b'{"tools": [{}]}') as tracker:
        tracker.begin(200, EVENTS)
        tracker.feed(START)
        assert not meter.calls
        tracker.feed(STOP)
        assert [made.offers_tools for made in meter.calls] == [True]
    assert len(meter.calls) == 1


@pytest.mark.parametrize(
    ("body", "offers_tools"),
    [
        (b'{"input": [{"type": "additional_tools", "tools": [{}]}]}', True),
        (b'{"input": "Give this chat a title", "tools": []}', False),
        (b'{"tools": [{}], "tool_choice": {"type": "function", "name": "title"}}', False),
    ],
)
async def test_tools_may_be_offered_inside_the_input(body, offers_tools):
    assert (await call(Meter(), 200, b"{}", body=body)).offers_tools is offers_tools


async def test_an_exception_is_the_providers_fault_and_goes_on(budget):
    meter = Meter(budget)
    with pytest.raises(OSError, match="no route"):
        async with meter.request(SONNET, BODY):
            raise OSError("no route")
    assert meter.calls[0].error.message.endswith("did not answer: no route")
    assert budget.settled == [(0, 0)]


async def test_a_cancelled_call_is_no_fault_but_is_charged(budget):
    meter, sent = Meter(budget), asyncio.Event()

    async def wait_for_ever():
        async with meter.request(SONNET, BODY) as tracker:
            tracker.sent = True
            sent.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(wait_for_ever())
    await sent.wait()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert (meter.calls[0].error, meter.calls[0].usage, budget.settled) == (None, None, [WORST])


async def test_a_provider_stalls_by_never_answering_or_by_a_long_silence():
    meter, work = Meter(), b'{"tools": [{"name": "shell"}]}'
    assert meter.stall_error(0) is None

    async with meter.request(SONNET, work) as tracker:
        assert meter.stall_error(3600).code is Code.PROVIDER_FAILED
        tracker.begin(200, EVENTS)
        tracker.feed(START + b': open\n\ndata: {"type": "ping"}\n\n')
        assert meter.stall_error(3600).code is Code.PROVIDER_FAILED
        tracker.feed(b'data: {"type": "content_block_start"}\n\n')
        assert meter.stall_error(3600) is None
        await call(meter, 200, START + STOP, EVENTS)
        assert "had sent nothing for" in meter.stall_error(0).message, (
            "a side request clears nothing"
        )
        tracker.feed(STOP)
        assert meter.stall_error(0) is None


@pytest.mark.parametrize(
    ("api", "headers", "filler"),
    [
        ("anthropic", EVENTS, b'event: ping\ndata: {"type": "ping"}\n\n'),
        ("openai", EVENTS, b": OPENROUTER PROCESSING\n\n"),
        ("openai", EVENTS, b'data: {"type": "keepalive"}\n\n'),
        ("openai", EVENTS, b'data: {"choices": [{"delta": {"role": "a", "content": ""}}]}\n\n'),
        ("openai", {}, b"\n \n"),
    ],
)
async def test_what_only_keeps_the_connection_open_is_silence(api, headers, filler):
    meter = Meter()
    await call(meter, 200, START + STOP, EVENTS)

    async with meter.request(replace(SONNET, api=api), BODY) as tracker:
        tracker.begin(200, headers)
        await asyncio.sleep(0.05)
        tracker.feed(filler)

        assert "had sent nothing" in meter.stall_error(0.05).message
