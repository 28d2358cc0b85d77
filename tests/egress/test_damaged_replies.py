"""Model calls through the egress proxy whose request or reply is a damaged copy of a real one."""

import asyncio
import json
import math
from dataclasses import astuple
from types import SimpleNamespace

import pytest

from pytest_reeval.common.errors import Code
from pytest_reeval.models import apis, backoff, transport
from pytest_reeval.spec.models import Route
from pytest_reeval.testing.scripted.apis import anthropic, chat, gemini, responses
from pytest_reeval.testing.scripted.exchange import USAGE, Call, Response, Tool

from ..damage import damaged_bytes, damaged_json, in_pieces, rounds

RESPONSE = Response(text="Stopping it.", calls=[Call(Tool("sh", {}), {"cmd": "make stop-server"})])
REQUEST = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "max_tokens": 9,
    "n": 1,
    "service_tier": "priority",
    "generationConfig": {"maxOutputTokens": 9},
    "tools": [{"name": "sh"}],
    "tool_choice": {"type": "auto"},
    "input": [{"tools": []}],
}
FORMATS = {
    "anthropic": (anthropic, "anthropic", "claude-sonnet-4-5", "/v1/messages"),
    "chat": (chat, "openai", "gpt-5", "/v1/chat/completions"),
    "responses": (responses, "openai", "gpt-5", "/v1/responses"),
    "gemini": (gemini, "google", "gemini-2.5-pro", "/v1/models/gemini-2.5-pro:generateContent"),
}


@pytest.fixture(params=FORMATS)
def sample(request):
    writer, api, model, path = FORMATS[request.param]
    asked = SimpleNamespace(model=model, body=REQUEST)
    return SimpleNamespace(
        api=api,
        path=path,
        request=REQUEST | {"model": model},
        events=list(writer.stream(asked, RESPONSE)),
        whole=writer.whole(asked, RESPONSE),
    )


def as_events(events):
    texts = (event if event == "[DONE]" else json.dumps(event) for event in events)
    return [f"data: {text}\n\n".encode() for text in texts]


def as_http(chunks, kind="text/event-stream", status=200):
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head.encode() + b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in [*chunks, b""])


@pytest.fixture
async def call(sample, internet, start_proxy, budget, monkeypatch):
    """`await call(reply, chance)` gives what the meter made of it, if the request was sent on."""
    pieces, endings = [], asyncio.Queue()
    monkeypatch.setattr(transport, "MAX_RETRIES", 0)
    monkeypatch.setattr(backoff, "GIVE_UP_SECONDS", 0)

    async def provide(exchange):
        for piece in pieces:
            exchange.writer.write(piece)
            await asyncio.sleep(0)

    url = (await internet.serve(provide)).url
    model = sample.request["model"]
    route = Route(api=sample.api, provider=sample.api, model=model, base_url=url, key_variable="K")
    proxy = await start_proxy(routes=[route], variables={"K": "sk-real-0123456789"}, budget=budget)

    async def serve(reader, writer):
        endings.put_nowait(
            await asyncio.gather(proxy.serve(reader, writer), return_exceptions=True)
        )

    port = await internet.listen(serve)

    async def call(reply, chance, request=sample.request):
        pieces[:], body = in_pieces(reply, chance), json.dumps(request)
        proxy.meter.calls.clear()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(
            f"POST {sample.path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
            f"X-Api-Key: {proxy.endpoint(route, port).key}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        async with asyncio.timeout(60):
            assert (await reader.read()).startswith(b"HTTP/1.1 ")
            writer.close()
            assert await endings.get() == [None]
        assert len(budget.settled) == len(budget.reserved)
        assert all(math.isfinite(usd) and usd >= 0 for _, usd in budget.reserved + budget.settled)
        [made] = proxy.meter.calls
        assert not made.error or made.error.code in (Code.PROVIDER_FAILED, Code.KEY_REJECTED)
        assert not made.usage or all(type(n) is int and n >= 0 for n in astuple(made.usage))
        return made

    return call


async def test_a_reply_that_is_cut_anywhere_is_the_providers_fault_or_all_there(sample, call):
    whole = as_http([json.dumps(sample.whole).encode()], "application/json")
    for chance in rounds(30):
        reply = chance.choice([as_http(as_events(sample.events)), whole])
        made = await call(reply[: chance.randrange(len(reply))], chance)
        assert made.error or made.usage in (USAGE, None)
        assert made.error or reply != whole or made.usage == USAGE
    assert (await call(reply, chance)).usage == USAGE


async def test_a_damaged_reply_is_metered_or_is_the_providers_fault(sample, call):
    for chance in rounds(60):
        events = [damaged_json(e, chance) if chance.random() < 0.5 else e for e in sample.events]
        whole = json.dumps(damaged_json(sample.whole, chance, faults=6)).encode()
        status = chance.choice([200, 200, 200, 101, 204, 304, 403, 429, 999])
        reply = chance.choice(
            [
                as_http(as_events(events)),
                as_http([whole], "application/json", status),
                damaged_bytes(as_http(as_events(sample.events)), chance),
                damaged_bytes(as_http([b"{}"], "application/json"), chance),
            ]
        )
        await call(reply, chance)


async def test_a_request_of_any_shape_is_metered(sample, call):
    reply = as_http(as_events(sample.events))
    for chance in rounds(20):
        made = await call(reply, chance, damaged_json(sample.request, chance, faults=6))
        assert (made.error, made.usage) == (None, USAGE)


def test_what_the_model_gives_its_tools_is_seen_whole(sample):
    for streamed, chunks in {
        True: as_events(sample.events),
        False: [json.dumps(sample.whole).encode()],
    }.items():
        reply = apis.FORMATS[sample.api].reader(streamed=streamed)
        reply.feed(b"".join(chunks))
        reply.end()
        assert reply.tool_input.count("make stop-server") == 1
        assert RESPONSE.text not in reply.tool_input
