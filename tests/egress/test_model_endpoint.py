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
def lend(start_gateway):
    """A gateway for one model, with a client that holds its placeholder."""

    async def lend(url, api="anthropic", variables=None, budget=None, **fields):
        route = Route(
            api=api, provider=api, model=MODELS[api], base_url=url, key_variable="KEY", **fields
        )
        variables = {"KEY": KEY} if variables is None else variables
        gateway = await start_gateway(
            "deny-all", routes=[route], variables=variables, budget=budget
        )
        gateway.lent = lent = gateway.endpoint(route, gateway.port)
        gateway.agent = gateway.client(None, base_url=lent.url, headers={"x-api-key": lent.key})
        return gateway

    return lend


def ask_anthropic(lent, model, stream):
    with anthropic.Anthropic(base_url=lent.url, api_key=lent.key) as client:
        messages = [{"role": "user", "content": "hi"}]
        reply = client.messages.create(model=model, max_tokens=9, messages=messages, stream=stream)
        return list(reply)


def ask_chat(lent, model, stream):
    with openai.OpenAI(base_url=f"{lent.url}/v1", api_key=lent.key) as client:
        messages = [{"role": "user", "content": "hi"}]
        return list(client.chat.completions.create(model=model, messages=messages, stream=stream))


def ask_responses(lent, model, stream):
    with openai.OpenAI(base_url=f"{lent.url}/v1", api_key=lent.key) as client:
        return list(client.responses.create(model=model, input="hi", stream=stream))


def ask_gemini(lent, model, stream):
    with genai.Client(api_key=lent.key, http_options={"base_url": lent.url}) as client:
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
async def test_the_vendors_sdks_are_metered(internet, lend, monkeypatch, api, ask, stream):
    monkeypatch.setenv("no_proxy", "*")
    with ScriptedModel(key=KEY) as model:
        internet.adopt(httpx.URL(model.url).port)
        gateway = await lend(model.url, api)
        assert MODELS[api] in str(await asyncio.to_thread(ask, gateway.lent, MODELS[api], stream))
    [call] = gateway.meter.calls
    assert (call.status, call.error, call.model) == (200, None, MODELS[api])
    assert call.usage == model.usage
    assert call.cost_usd > 0
    assert gateway.model_requests == 1


async def test_the_real_key_goes_out_and_never_comes_back(internet, lend):
    provider = await internet.serve(at="https://model_endpoint.test")
    gateway = await lend("https://model_endpoint.test/team/é")
    headers = {"Authorization": f"Bearer {gateway.lent.key}", "anthropic-beta": "b"}
    reply = await gateway.agent.post("/v1/messages?beta=true", json={}, headers=headers)

    [seen] = provider.seen
    assert seen.target == "/team/%C3%A9/v1/messages?beta=true"
    assert seen.headers.items() >= {("x-api-key", KEY), ("host", "model_endpoint.test")}
    assert seen.headers["anthropic-beta"] == "b"
    assert "authorization" not in seen.headers
    assert reply.json()["headers"]["x-api-key"] == gateway.lent.key
    assert gateway.requests[0]["substituted"] == ["KEY"]
    assert gateway.contacted == {"model_endpoint.test"}
    assert KEY not in repr([gateway.requests, gateway.traced])


async def test_a_bearer_token_for_anthropic_stays_one(internet, lend):
    provider = await internet.serve()
    gateway = await lend(provider.url)
    headers = {"Authorization": f"Bearer {gateway.lent.key}"}
    await gateway.client(None).post(f"{gateway.lent.url}/v1/messages", json={}, headers=headers)
    assert provider.seen[0].headers["authorization"] == f"Bearer {KEY}"


async def test_a_key_in_the_query_moves_to_a_header(internet, lend):
    provider = await internet.serve()
    gateway = await lend(provider.url, "google")
    path = "/v1beta/models/gemini-2.5-flash:streamGenerateContent"
    url = f"{gateway.lent.url}{path}?key={gateway.lent.key}&alt=sse"
    await gateway.client(None).post(url, json={})
    assert provider.seen[0].target == f"{path}?alt=sse"
    assert provider.seen[0].headers["x-goog-api-key"] == KEY


async def test_a_local_server_needs_no_key_and_a_dummy_one_is_not_masked(internet, lend):
    provider = await internet.serve()
    keyless = await lend(provider.url, variables={}, key_required=False)
    assert "x-api-key" not in (await keyless.agent.post("/v1/messages", json={})).json()["headers"]
    dummy = await lend(provider.url, variables={"KEY": "size"})
    assert "size" in (await dummy.agent.post("/v1/messages", json={})).json()


async def test_each_route_has_its_own_placeholder(internet, start_gateway):
    servers = [await internet.serve(), await internet.serve()]
    routes = [
        Route(api="openai", provider="x", model="m", base_url=server.url, key_variable=name)
        for server, name in zip(servers, "AB", strict=True)
    ]
    gateway = await start_gateway(routes=routes, variables={"A": "a", "B": "b"})
    client = gateway.client(None)
    for route in routes:
        lent = gateway.endpoint(route, gateway.port)
        await client.get(f"{lent.url}/v1/models", headers={"Authorization": f"Bearer {lent.key}"})
    assert [server.seen[0].headers["authorization"] for server in servers] == [
        "Bearer a",
        "Bearer b",
    ]


async def test_a_request_without_the_placeholder_goes_nowhere(internet, lend):
    gateway = await lend((await internet.serve()).url)
    reply = await gateway.agent.post("/v1/messages", json={}, headers={"x-api-key": "guess"})
    assert reply.status_code == 401
    assert (internet.dialled, gateway.fatal.done()) == ([], False)
    assert gateway.requests[0]["allowed"] is False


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
async def test_only_the_apis_own_endpoints_are_forwarded(internet, lend, api, line):
    gateway = await lend((await internet.serve()).url, api)
    request = f"{line} HTTP/1.1\r\nHost: x\r\nx-api-key: {gateway.lent.key}\r\n\r\n"
    assert (await gateway.ask(request.encode())).startswith(b"HTTP/1.1 403")
    assert internet.dialled == []


@pytest.mark.parametrize(
    ("api", "method", "path"),
    [
        ("anthropic", "POST", "/v1/messages/count_tokens"),
        ("openai", "GET", "/v1/models"),
        ("google", "POST", "/v1beta/models/m:countTokens"),
    ],
)
async def test_side_endpoints_are_not_model_calls(internet, lend, budget, api, method, path):
    gateway = await lend((await internet.serve()).url, api, budget=budget)
    assert (await gateway.agent.request(method, path)).json()["target"] == path
    assert (gateway.meter.calls, budget.reserved, gateway.model_requests) == ([], [], 0)


async def test_a_chat_stream_is_asked_for_its_usage(internet, lend):
    provider = await internet.serve()
    gateway = await lend(provider.url, "openai")
    for body in ({"stream": True, "stream_options": {"x": 1}}, {"stream": False}):
        await gateway.agent.post("/v1/chat/completions", json=body)
    options = [json.loads(seen.body).get("stream_options") for seen in provider.seen]
    assert options == [{"x": 1, "include_usage": True}, None]
    assert provider.connections == 1


async def test_a_side_job_is_priced_by_its_own_model(internet, lend):
    provider = await internet.serve(lambda it: it.reply({"usage": {"input_tokens": 1000}}))
    gateway = await lend(provider.url)
    await gateway.agent.post("/v1/messages", json={"model": "claude-haiku-4-5"})
    assert gateway.meter.calls[0].cost_usd == pytest.approx(0.001)


async def test_a_client_that_ignores_no_proxy_still_reaches_its_model(internet, lend):
    gateway = await lend((await internet.serve()).url, "openai")
    lent, own = gateway.lent, f"127.0.0.1:{gateway.port}"
    assert (await gateway.client().get(f"{lent.url}/v1/models?key={lent.key}")).is_success
    tunnelled = await gateway.ask(
        f"CONNECT {own} HTTP/1.1\r\nHost: {own}\r\n\r\n"
        f"GET /v1/models?key={lent.key} HTTP/1.0\r\n\r\n".encode()
    )
    assert b'"target": "/v1/models"' in tunnelled


async def test_each_event_arrives_before_the_next_is_sent(internet, lend):
    arrived = asyncio.Event()

    async def answer(exchange):
        await exchange.begin(200, EVENTS)
        await exchange.write(START + TEXT)
        await arrived.wait()
        await exchange.write(STOP)
        await asyncio.Event().wait()

    gateway = await lend((await internet.serve(answer)).url)
    async with gateway.agent.stream("POST", "/v1/messages", json={}) as reply:
        chunks = reply.aiter_bytes()
        assert await anext(chunks) == START + TEXT
        arrived.set()
        assert await anext(chunks) == STOP
        assert gateway.meter.calls[0].usage == Usage(input=7)


async def test_a_rejected_key_is_fatal_and_is_not_quoted(internet, lend):
    said = {"error": {"message": f"Incorrect key: {KEY}"}}
    gateway = await lend((await internet.serve(lambda it: it.reply(said, 401))).url)
    assert (await gateway.agent.post("/v1/messages", json={})).status_code == 403
    error = gateway.fatal.result()
    assert error.code is Code.KEY_REJECTED
    assert "rejected KEY" in error.message
    assert error.message.endswith(f"Incorrect key: {gateway.lent.key}")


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


async def test_the_agent_never_sees_a_busy_or_stumbling_provider(internet, lend):
    provider = await internet.serve(
        in_turn((429, "slow down"), (529, "later"), START + OVERLOADED, (500, "oops"), START, GOOD)
    )
    gateway = await lend(provider.url)

    reply = await gateway.agent.post("/v1/messages", json={})

    assert (reply.status_code, reply.content) == (200, GOOD)
    assert [call.status for call in gateway.meter.calls] == [429, 529, 200, 500, 200, 200]
    assert [call.usage for call in gateway.meter.calls[:4]] == [Usage()] * 4
    assert gateway.meter.seconds_lost >= 0.14


async def test_a_provider_that_stays_busy_ends_the_turn(internet, lend, monkeypatch):
    monkeypatch.setattr(backoff, "GIVE_UP_SECONDS", 0.05)
    gateway = await lend((await internet.serve(in_turn((429, "slow down")))).url)

    await gateway.agent.post("/v1/messages", json={})

    assert gateway.fatal.result().message.endswith("HTTP 429: slow down")
    assert len(gateway.meter.calls) > 2


async def test_an_account_without_credit_stops_the_run(internet, lend, budget):
    provider = await internet.serve(in_turn((400, "Your credit balance is too low.")))
    gateway = await lend(provider.url, budget=budget)

    await gateway.agent.post("/v1/messages", json={})

    assert (gateway.fatal.result().code, len(provider.seen)) == (Code.OUT_OF_CREDIT, 1)
    assert budget.halted == [gateway.fatal.result().message]


def ending_at(tokens):
    delta = {"delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": tokens}}
    return START + TEXT + f"data: {json.dumps(delta)}\n\n".encode() + STOP


async def test_a_reply_that_reaches_a_lowered_limit_is_asked_for_again(internet, lend, budget):
    provider = await internet.serve(in_turn(ending_at(5000), ending_at(64_000)))
    gateway = await lend(provider.url, budget=budget)
    budget.limits = [5000]

    reply = await gateway.agent.post("/v1/messages", json={"max_tokens": 64_000})

    assert [json.loads(seen.body)["max_tokens"] for seen in provider.seen] == [5000, 64_000]
    assert reply.content == ending_at(64_000), "its own limit is the agent's business"
    assert budget.need["lowered"] == (10_000, 64_000)
    assert [tokens for tokens, _ in budget.settled] == [5007, 64_007]


async def test_with_no_room_to_ask_again_it_is_a_budget_stop(internet, lend, budget):
    gateway = await lend((await internet.serve(in_turn(ending_at(5000)))).url, budget=budget)
    budget.limits, budget.requests_left = [5000], 1

    reply = await gateway.agent.post("/v1/messages", json={"max_tokens": 64_000})

    assert (reply.status_code, gateway.fatal.result().code) == (403, Code.BUDGET_SPENT)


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
async def test_each_api_has_its_own_limit(internet, lend, budget, api, path, body, lowered):
    provider = await internet.serve()
    gateway = await lend(provider.url, api, budget=budget)
    budget.limits = [600]

    await gateway.agent.post(path, json=body)

    assert json.loads(provider.seen[0].body) == body | lowered


async def test_an_agent_that_gives_up_waiting_is_not_to_blame(
    internet, lend, budget, eventually, monkeypatch
):
    monkeypatch.setattr("pytest_reeval.models.meter.LONG_WAIT", 0)
    gateway = await lend((await internet.serve()).url, budget=budget)
    budget.has_room.clear()
    asking = asyncio.create_task(gateway.agent.post("/v1/messages", json={}))
    await eventually(lambda: budget.reserved)

    asking.cancel()
    await eventually(lambda: gateway.meter.calls)

    assert "gave up while its request" in gateway.meter.calls[0].error.message


async def test_a_broken_stream_is_broken_for_the_agent_too(internet, lend):
    async def answer(exchange):
        await exchange.begin(200, EVENTS)
        await exchange.write(START + TEXT)

    gateway = await lend((await internet.serve(answer)).url)
    with pytest.raises(httpx.RemoteProtocolError):
        await gateway.agent.post("/v1/messages", json={})
    assert "broke off its reply" in gateway.meter.calls[0].error.message


async def test_an_unreachable_provider_is_at_fault_and_costs_nothing(lend, budget):
    gateway = await lend("https://nowhere.test", budget=budget)
    assert (await gateway.agent.post("/v1/messages", json={})).status_code == 502
    error = gateway.meter.calls[0].error
    assert error.code is Code.PROVIDER_FAILED
    assert error.message.endswith("cannot reach nowhere.test: the name does not resolve")
    assert set(budget.settled) == {(0, 0)}


async def test_a_stalled_provider_is_at_fault(internet, lend, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.05)
    gateway = await lend((await internet.serve(lambda it: it.reader.read())).url)
    assert (await gateway.agent.post("/v1/messages", json={})).status_code == 504
    assert gateway.meter.calls[0].error.message.endswith("stalled")


@pytest.mark.parametrize("ending", ["hang up", "close"])
async def test_giving_up_stops_the_provider_and_is_no_fault(
    internet, lend, budget, eventually, ending
):
    provider = await internet.serve(lambda it: it.reader.read())
    gateway = await lend(provider.url, budget=budget)
    asking = asyncio.create_task(gateway.agent.post("/v1/messages", json={}))
    await eventually(lambda: provider.seen)
    if ending == "close":
        await gateway.close()
        assert budget.settled
    asking.cancel()
    await asyncio.gather(asking, return_exceptions=True)
    await eventually(lambda: provider.seen[0].reader.at_eof() and budget.settled)
    assert [call.error for call in gateway.meter.calls] == [None]
    assert budget.settled[0] == pytest.approx(budget.reserved[0])


async def test_nothing_is_sent_until_the_budget_has_room(internet, lend, budget, eventually):
    gateway = await lend((await internet.serve()).url, budget=budget)
    budget.has_room.clear()
    asking = asyncio.create_task(gateway.agent.post("/v1/messages", json={}))
    await eventually(lambda: budget.reserved)
    assert internet.dialled == []
    budget.has_room.set()
    assert (await asking).is_success


async def test_a_spent_budget_is_fatal(internet, lend, budget):
    gateway = await lend((await internet.serve()).url, budget=budget)
    budget.requests_left = 0
    assert "the budget is spent" in (await gateway.agent.post("/v1/messages", json={})).text
    assert gateway.fatal.result().code is Code.BUDGET_SPENT
    assert (internet.dialled, gateway.meter.calls) == ([], [])


@pytest.mark.parametrize(
    ("url", "variables", "problem"),
    [
        ("https://model_endpoint.test", {}, "KEY is not set"),
        ("https://model_endpoint.test", {"KEY": "abc\ndef"}, "(character 4)"),
        ("https://model_endpoint.test:https", {"KEY": KEY}, "must have a valid host and port"),
    ],
)
async def test_a_route_that_cannot_work_is_fatal(lend, url, variables, problem):
    gateway = await lend(url, variables=variables)
    assert (await gateway.agent.post("/v1/messages", json={})).status_code == 403
    assert problem in gateway.fatal.result().message


@pytest.mark.parametrize(("size", "status"), [(2, 400), (2**23, 413)])
async def test_a_body_that_cannot_be_metered_is_refused(internet, lend, monkeypatch, size, status):
    monkeypatch.setattr(model_endpoint, "MAX_REQUEST_BYTES", 2**20)
    gateway = await lend((await internet.serve()).url)
    assert (await gateway.agent.post("/v1/messages", content=bytes(size))).status_code == status
    assert internet.dialled == []
