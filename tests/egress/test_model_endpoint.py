import asyncio
import json

import anthropic
import httpx
import openai
import pytest
from google import genai

from pytest_reeval.common.errors import Code
from pytest_reeval.common.usage import Usage
from pytest_reeval.egress import model_endpoint
from pytest_reeval.models import backoff, transport
from pytest_reeval.spec.models import Route
from pytest_reeval.testing.scripted.model import ScriptedModel

KEY = "sk-real-0123456789"
MODELS = {"anthropic": "claude-sonnet-4-5", "openai": "gpt-5", "google": "gemini-2.5-pro"}
EVENTS = {"Content-Type": "text/event-stream"}
START = b'data: {"type": "message_start", "message": {"usage": {"input_tokens": 7}}}\n\n'
TEXT = b'data: {"type": "content_block_start"}\n\n'
STOP = b'data: {"type": "message_stop"}\n\n'


@pytest.fixture
def model_proxy(start_proxy):
    """An egress proxy for one model, with a client that holds its placeholder."""

    async def model_proxy(url, api="anthropic", variables=None, budget=None, **fields):
        route = Route(
            api=api, provider=api, model=MODELS[api], base_url=url, key_variable="KEY", **fields
        )
        variables = {"KEY": KEY} if variables is None else variables
        proxy = await start_proxy("deny-all", routes=[route], variables=variables, budget=budget)
        proxy.endpoint = endpoint = proxy.endpoint(route, proxy.port)
        proxy.agent = proxy.client(None, base_url=endpoint.url, headers={"x-api-key": endpoint.key})
        return proxy

    return model_proxy


def ask_anthropic(endpoint, model, stream):
    with anthropic.Anthropic(base_url=endpoint.url, api_key=endpoint.key) as client:
        messages = [{"role": "user", "content": "hi"}]
        reply = client.messages.create(model=model, max_tokens=9, messages=messages, stream=stream)
        return list(reply)


def ask_chat(endpoint, model, stream):
    with openai.OpenAI(base_url=f"{endpoint.url}/v1", api_key=endpoint.key) as client:
        messages = [{"role": "user", "content": "hi"}]
        return list(client.chat.completions.create(model=model, messages=messages, stream=stream))


def ask_responses(endpoint, model, stream):
    with openai.OpenAI(base_url=f"{endpoint.url}/v1", api_key=endpoint.key) as client:
        return list(client.responses.create(model=model, input="hi", stream=stream))


def ask_gemini(endpoint, model, stream):
    with genai.Client(api_key=endpoint.key, http_options={"base_url": endpoint.url}) as client:
        ask = client.models.generate_content_stream if stream else client.models.generate_content
        return list(ask(model=model, contents="hi"))


@pytest.mark.filterwarnings("ignore:The model .* is deprecated")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "ask"),
    [
        ("anthropic", ask_anthropic),
        ("openai", ask_chat),
        ("openai", ask_responses),
        ("google", ask_gemini),
    ],
)
async def test_the_vendors_sdks_are_metered(internet, model_proxy, monkeypatch, api, ask, stream):
    monkeypatch.setenv("no_proxy", "*")
    with ScriptedModel(key=KEY) as model:
        internet.adopt(httpx.URL(model.url).port)
        proxy = await model_proxy(model.url, api)
        assert MODELS[api] in str(await asyncio.to_thread(ask, proxy.endpoint, MODELS[api], stream))
    [call] = proxy.meter.calls
    assert (call.status, call.error, call.model) == (200, None, MODELS[api])
    assert call.usage == model.usage
    assert call.cost_usd > 0
    assert proxy.model_requests == 1


async def test_the_real_key_goes_out_and_never_comes_back(internet, model_proxy):
    provider = await internet.serve(at="https://model_endpoint.test")
    proxy = await model_proxy("https://model_endpoint.test/team/é")
    headers = {"Authorization": f"Bearer {proxy.endpoint.key}", "anthropic-beta": "b"}
    reply = await proxy.agent.post("/v1/messages?beta=true", json={}, headers=headers)

    [seen] = provider.seen
    assert seen.target == "/team/%C3%A9/v1/messages?beta=true"
    assert seen.headers.items() >= {("x-api-key", KEY), ("host", "model_endpoint.test")}
    assert seen.headers["anthropic-beta"] == "b"
    assert "authorization" not in seen.headers
    assert reply.json()["headers"]["x-api-key"] == proxy.endpoint.key
    assert proxy.requests[0]["substituted"] == ["KEY"]
    assert proxy.contacted == {"model_endpoint.test"}
    assert KEY not in repr([proxy.requests, proxy.traced])


async def test_a_bearer_token_for_anthropic_stays_one(internet, model_proxy):
    provider = await internet.serve()
    proxy = await model_proxy(provider.url)
    headers = {"Authorization": f"Bearer {proxy.endpoint.key}"}
    await proxy.client(None).post(f"{proxy.endpoint.url}/v1/messages", json={}, headers=headers)
    assert provider.seen[0].headers["authorization"] == f"Bearer {KEY}"


async def test_a_key_in_the_query_moves_to_a_header(internet, model_proxy):
    provider = await internet.serve()
    proxy = await model_proxy(provider.url, "google")
    path = "/v1beta/models/gemini-2.5-flash:streamGenerateContent"
    url = f"{proxy.endpoint.url}{path}?key={proxy.endpoint.key}&alt=sse"
    await proxy.client(None).post(url, json={})
    assert provider.seen[0].target == f"{path}?alt=sse"
    assert provider.seen[0].headers["x-goog-api-key"] == KEY


async def test_a_local_server_needs_no_key_and_a_dummy_one_is_not_masked(internet, model_proxy):
    provider = await internet.serve()
    keyless = await model_proxy(provider.url, variables={}, key_required=False)
    assert "x-api-key" not in (await keyless.agent.post("/v1/messages", json={})).json()["headers"]
    dummy = await model_proxy(provider.url, variables={"KEY": "size"})
    assert "size" in (await dummy.agent.post("/v1/messages", json={})).json()


async def test_each_route_has_its_own_placeholder(internet, start_proxy):
    servers = [await internet.serve(), await internet.serve()]
    routes = [
        Route(api="openai", provider="x", model="m", base_url=server.url, key_variable=name)
        for server, name in zip(servers, "AB", strict=True)
    ]
    proxy = await start_proxy(routes=routes, variables={"A": "a", "B": "b"})
    client = proxy.client(None)
    for route in routes:
        endpoint = proxy.endpoint(route, proxy.port)
        await client.get(
            f"{endpoint.url}/v1/models", headers={"Authorization": f"Bearer {endpoint.key}"}
        )
    assert [server.seen[0].headers["authorization"] for server in servers] == [
        "Bearer a",
        "Bearer b",
    ]


async def test_a_request_without_the_placeholder_goes_nowhere(internet, model_proxy):
    proxy = await model_proxy((await internet.serve()).url)
    reply = await proxy.agent.post("/v1/messages", json={}, headers={"x-api-key": "guess"})
    assert reply.status_code == 401
    assert (internet.dialled, proxy.fatal.done()) == ([], False)
    assert proxy.requests[0]["allowed"] is False


@pytest.mark.parametrize(
    ("api", "line"),
    [
        ("anthropic", "GET /v1/messages"),
        ("anthropic", "POST /v1/messages/batches"),
        ("anthropic", "POST /v1/messages/../files"),
        ("anthropic", "POST /v1/chat/completions"),
        ("openai", "DELETE /v1/models/mine"),
        ("openai", "GET /v1/models/../files"),
        ("openai", "GET /v1/models/%2e%2e/files"),
        ("google", "POST /v1beta/models/m:batchGenerateContent"),
    ],
)
async def test_only_the_apis_own_endpoints_are_forwarded(internet, model_proxy, api, line):
    proxy = await model_proxy((await internet.serve()).url, api)
    request = f"{line} HTTP/1.1\r\nHost: x\r\nx-api-key: {proxy.endpoint.key}\r\n\r\n"
    assert (await proxy.ask(request.encode())).startswith(b"HTTP/1.1 403")
    assert internet.dialled == []


@pytest.mark.parametrize(
    ("api", "method", "path"),
    [
        ("anthropic", "POST", "/v1/messages/count_tokens"),
        ("openai", "GET", "/v1/models"),
        ("google", "POST", "/v1beta/models/m:countTokens"),
    ],
)
async def test_side_endpoints_are_not_model_calls(internet, model_proxy, budget, api, method, path):
    proxy = await model_proxy((await internet.serve()).url, api, budget=budget)
    assert (await proxy.agent.request(method, path)).json()["target"] == path
    assert (proxy.meter.calls, budget.reserved, proxy.model_requests) == ([], [], 0)


async def test_a_chat_stream_is_asked_for_its_usage(internet, model_proxy):
    provider = await internet.serve()
    proxy = await model_proxy(provider.url, "openai")
    for body in ({"stream": True, "stream_options": {"x": 1}}, {"stream": False}):
        await proxy.agent.post("/v1/chat/completions", json=body)
    options = [json.loads(seen.body).get("stream_options") for seen in provider.seen]
    assert options == [{"x": 1, "include_usage": True}, None]
    assert provider.connections == 1


async def test_a_side_job_is_priced_by_its_own_model(internet, model_proxy):
    provider = await internet.serve(lambda it: it.reply({"usage": {"input_tokens": 1000}}))
    proxy = await model_proxy(provider.url)
    await proxy.agent.post("/v1/messages", json={"model": "claude-haiku-4-5"})
    assert proxy.meter.calls[0].cost_usd == pytest.approx(0.001)


async def test_a_client_that_ignores_no_proxy_still_reaches_its_model(internet, model_proxy):
    proxy = await model_proxy((await internet.serve()).url, "openai")
    endpoint, own = proxy.endpoint, f"127.0.0.1:{proxy.port}"
    assert (await proxy.client().get(f"{endpoint.url}/v1/models?key={endpoint.key}")).is_success
    tunnelled = await proxy.ask(
        f"CONNECT {own} HTTP/1.1\r\nHost: {own}\r\n\r\n"
        f"GET /v1/models?key={endpoint.key} HTTP/1.0\r\n\r\n".encode()
    )
    assert b'"target": "/v1/models"' in tunnelled


async def test_each_event_arrives_before_the_next_is_sent(internet, model_proxy):
    arrived = asyncio.Event()

    async def answer(exchange):
        await exchange.begin(200, EVENTS)
        await exchange.write(START + TEXT)
        await arrived.wait()
        await exchange.write(STOP)
        await asyncio.Event().wait()

    proxy = await model_proxy((await internet.serve(answer)).url)
    async with proxy.agent.stream("POST", "/v1/messages", json={}) as reply:
        chunks = reply.aiter_bytes()
        assert await anext(chunks) == START + TEXT
        arrived.set()
        assert await anext(chunks) == STOP
        assert proxy.meter.calls[0].usage == Usage(input=7)


async def test_a_rejected_key_is_fatal_and_is_not_quoted(internet, model_proxy):
    said = {"error": {"message": f"Incorrect key: {KEY}"}}
    proxy = await model_proxy((await internet.serve(lambda it: it.reply(said, 401))).url)
    assert (await proxy.agent.post("/v1/messages", json={})).status_code == 403
    error = proxy.fatal.result()
    assert error.code is Code.KEY_REJECTED
    assert "rejected KEY" in error.message
    assert error.message.endswith(f"Incorrect key: {proxy.endpoint.key}")


def in_turn(*answers):
    """A server's answers, of which the last repeats: events to stream, or a status and an error."""
    left = list(answers)

    async def answer(exchange):
        match left.pop(0) if left[1:] else left[0]:
            case bytes(events):
                await exchange.reply(events, headers=EVENTS)
            case status, said:
                await exchange.reply({"error": said}, status, {"Retry-After": "0.02"})

    return answer


OVERLOADED = b'data: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
GOOD = START + TEXT + STOP


async def test_the_agent_never_sees_a_busy_or_stumbling_provider(internet, model_proxy):
    provider = await internet.serve(
        in_turn((429, "slow down"), (529, "later"), START + OVERLOADED, (500, "oops"), START, GOOD)
    )
    proxy = await model_proxy(provider.url)

    reply = await proxy.agent.post("/v1/messages", json={})

    assert (reply.status_code, reply.content) == (200, GOOD)
    assert [call.status for call in proxy.meter.calls] == [429, 529, 200, 500, 200, 200]
    assert [call.usage for call in proxy.meter.calls[:4]] == [Usage()] * 4
    assert proxy.meter.seconds_lost >= 0.14


async def test_a_provider_that_stays_busy_ends_the_turn(internet, model_proxy, monkeypatch):
    monkeypatch.setattr(backoff, "GIVE_UP_SECONDS", 0.05)
    proxy = await model_proxy((await internet.serve(in_turn((429, "slow down")))).url)

    await proxy.agent.post("/v1/messages", json={})

    assert proxy.fatal.result().message.endswith("HTTP 429: slow down")
    assert len(proxy.meter.calls) > 2


async def test_an_account_without_credit_stops_the_run(internet, model_proxy, budget):
    provider = await internet.serve(in_turn((400, "Your credit balance is too low.")))
    proxy = await model_proxy(provider.url, budget=budget)

    await proxy.agent.post("/v1/messages", json={})

    assert (proxy.fatal.result().code, len(provider.seen)) == (Code.OUT_OF_CREDIT, 1)
    assert budget.stop_reason == [proxy.fatal.result().message]


def ending_at(tokens):
    delta = {"delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": tokens}}
    return START + TEXT + f"data: {json.dumps(delta)}\n\n".encode() + STOP


async def test_a_reply_that_reaches_a_lowered_limit_is_asked_for_again(
    internet, model_proxy, budget
):
    provider = await internet.serve(in_turn(ending_at(5000), ending_at(64_000)))
    proxy = await model_proxy(provider.url, budget=budget)
    budget.limits = [5000]

    reply = await proxy.agent.post("/v1/messages", json={"max_tokens": 64_000})

    assert [json.loads(seen.body)["max_tokens"] for seen in provider.seen] == [5000, 64_000]
    assert reply.content == ending_at(64_000), "its own limit is the agent's business"
    assert budget.need["lowered"] == (10_000, 64_000)
    assert [tokens for tokens, _ in budget.settled] == [5007, 64_007]


async def test_with_no_room_to_ask_again_it_is_a_budget_stop(internet, model_proxy, budget):
    proxy = await model_proxy((await internet.serve(in_turn(ending_at(5000)))).url, budget=budget)
    budget.limits, budget.requests_left = [5000], 1

    reply = await proxy.agent.post("/v1/messages", json={"max_tokens": 64_000})

    assert (reply.status_code, proxy.fatal.result().code) == (403, Code.BUDGET_SPENT)


@pytest.mark.parametrize(
    ("api", "path", "body", "lowered"),
    [
        ("openai", "/v1/responses", {}, {"max_output_tokens": 600}),
        ("openai", "/v1/chat/completions", {"messages": []}, {"max_completion_tokens": 600}),
        (
            "openai",
            "/v1/chat/completions",
            {"messages": [], "max_tokens": 900},
            {"max_tokens": 600},
        ),
        (
            "google",
            "/v1beta/models/m:generateContent",
            {"generationConfig": {"topK": 1}},
            {"generationConfig": {"topK": 1, "maxOutputTokens": 600}},
        ),
    ],
)
async def test_each_api_has_its_own_limit(internet, model_proxy, budget, api, path, body, lowered):
    provider = await internet.serve()
    proxy = await model_proxy(provider.url, api, budget=budget)
    budget.limits = [600]

    await proxy.agent.post(path, json=body)

    assert json.loads(provider.seen[0].body) == body | lowered


async def test_an_agent_that_gives_up_waiting_is_not_to_blame(
    internet, model_proxy, budget, eventually, monkeypatch
):
    monkeypatch.setattr("pytest_reeval.models.meter.LONG_WAIT_SECONDS", 0)
    proxy = await model_proxy((await internet.serve()).url, budget=budget)
    budget.has_room.clear()
    asking = asyncio.create_task(proxy.agent.post("/v1/messages", json={}))
    await eventually(lambda: budget.reserved)

    asking.cancel()
    await eventually(lambda: proxy.meter.calls)

    assert "gave up while its request" in proxy.meter.calls[0].error.message


async def test_a_broken_stream_is_broken_for_the_agent_too(internet, model_proxy):
    async def answer(exchange):
        await exchange.begin(200, EVENTS)
        await exchange.write(START + TEXT)

    proxy = await model_proxy((await internet.serve(answer)).url)
    with pytest.raises(httpx.RemoteProtocolError):
        await proxy.agent.post("/v1/messages", json={})
    assert "broke off its reply" in proxy.meter.calls[0].error.message


async def test_an_unreachable_provider_is_at_fault_and_costs_nothing(model_proxy, budget):
    proxy = await model_proxy("https://nowhere.test", budget=budget)
    assert (await proxy.agent.post("/v1/messages", json={})).status_code == 502
    error = proxy.meter.calls[0].error
    assert error.code is Code.PROVIDER_FAILED
    assert error.message.endswith("cannot reach nowhere.test: the name does not resolve")
    assert set(budget.settled) == {(0, 0)}


async def test_a_stalled_provider_is_at_fault(internet, model_proxy, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.05)
    proxy = await model_proxy((await internet.serve(lambda it: it.reader.read())).url)
    assert (await proxy.agent.post("/v1/messages", json={})).status_code == 504
    assert proxy.meter.calls[0].error.message.endswith("stalled")


@pytest.mark.parametrize("ending", ["hang up", "close"])
async def test_giving_up_stops_the_provider_and_is_no_fault(
    internet, model_proxy, budget, eventually, ending
):
    provider = await internet.serve(lambda it: it.reader.read())
    proxy = await model_proxy(provider.url, budget=budget)
    asking = asyncio.create_task(proxy.agent.post("/v1/messages", json={}))
    await eventually(lambda: provider.seen)
    if ending == "close":
        await proxy.close()
        assert budget.settled
    asking.cancel()
    await asyncio.gather(asking, return_exceptions=True)
    await eventually(lambda: provider.seen[0].reader.at_eof() and budget.settled)
    assert [call.error for call in proxy.meter.calls] == [None]
    assert budget.settled[0] == pytest.approx(budget.reserved[0])


async def test_nothing_is_sent_until_the_budget_has_room(internet, model_proxy, budget, eventually):
    proxy = await model_proxy((await internet.serve()).url, budget=budget)
    budget.has_room.clear()
    asking = asyncio.create_task(proxy.agent.post("/v1/messages", json={}))
    await eventually(lambda: budget.reserved)
    assert internet.dialled == []
    budget.has_room.set()
    assert (await asking).is_success


async def test_a_spent_budget_is_fatal(internet, model_proxy, budget):
    proxy = await model_proxy((await internet.serve()).url, budget=budget)
    budget.requests_left = 0
    assert "the budget is spent" in (await proxy.agent.post("/v1/messages", json={})).text
    assert proxy.fatal.result().code is Code.BUDGET_SPENT
    assert (internet.dialled, proxy.meter.calls) == ([], [])


@pytest.mark.parametrize(
    ("url", "variables", "problem"),
    [
        ("https://model_endpoint.test", {}, "KEY is not set"),
        ("https://model_endpoint.test", {"KEY": "abc\ndef"}, "(character 4)"),
        ("https://model_endpoint.test:https", {"KEY": KEY}, "must have a valid host and port"),
    ],
)
async def test_a_route_that_cannot_work_is_fatal(model_proxy, url, variables, problem):
    proxy = await model_proxy(url, variables=variables)
    assert (await proxy.agent.post("/v1/messages", json={})).status_code == 403
    assert problem in proxy.fatal.result().message


@pytest.mark.parametrize(("size", "status"), [(2, 400), (2**23, 413)])
async def test_a_body_that_cannot_be_metered_is_refused(
    internet, model_proxy, monkeypatch, size, status
):
    monkeypatch.setattr(model_endpoint, "MAX_REQUEST_BYTES", 2**20)
    proxy = await model_proxy((await internet.serve()).url)
    assert (await proxy.agent.post("/v1/messages", content=bytes(size))).status_code == status
    assert internet.dialled == []
