"""An agent's requests through the egress proxy to a server that has its own names and headers."""

import json

import pytest

from pytest_reeval import antigravity, claude_code, codex, cursor, direct, secret
from pytest_reeval.common.errors import Code
from pytest_reeval.models import prices

BADGE, TEAM = "badge-0123456789", "platform"
HEADERS = {"X-Badge": secret("BADGE"), "X-Team": TEAM}
MESSAGE = {"content": [], "usage": {"input_tokens": 1000, "output_tokens": 0}}


@pytest.fixture
def connect(internet, start_proxy, monkeypatch):
    monkeypatch.setattr(prices, "_real_models", {})

    async def connect(answer, kind=claude_code, model="team/main"):
        server = await internet.serve(answer)
        (route,) = kind(model, base_url=f"{server.url}?v=1", headers=HEADERS).routes([direct()])
        variables = {"BADGE": BADGE, "CURSOR_API_KEY": "k"}
        proxy = await start_proxy("deny-all", routes=[route], variables=variables)
        endpoint = proxy.endpoint(route, proxy.port)
        headers = {"x-api-key": endpoint.key, "x-team": "the agent's"}
        proxy.agent = proxy.client(None, base_url=endpoint.url, headers=headers)
        proxy.seen = server.seen
        return proxy

    return connect


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (claude_code, "/v1/messages"),
        (claude_code, "/v1/messages/count_tokens"),
        (codex, "/v1/responses"),
        (antigravity, "/v1beta/models/team/main:generateContent"),
        (cursor, "/auth/exchange_user_api_key"),
    ],
)
async def test_every_request_gets_the_headers_and_the_query(connect, kind, path):
    proxy = await connect(lambda exchange: exchange.reply({"accessToken": "t"}), kind)

    await proxy.agent.post(f"{path}?beta=true", json={})

    request = proxy.seen[0]
    assert (request.headers["x-badge"], request.headers["x-team"]) == (BADGE, TEAM)
    assert request.target.startswith(f"{path}?v=1")


@pytest.mark.parametrize(
    ("path", "status", "team"),
    [("", 200, TEAM), ("", 400, "[REDACTED]"), ("/count_tokens", 400, "[REDACTED]")],
)
async def test_an_echoed_secret_is_hidden_and_so_is_a_plain_value_in_a_refusal(
    connect, path, status, team
):
    async def echo(exchange):
        said = {name: exchange.headers[name] for name in ("x-badge", "x-team")}
        await exchange.reply(MESSAGE | said, status, said)

    proxy = await connect(echo)

    reply = await proxy.agent.post(f"/v1/messages{path}", json={})

    for echoed in (reply.json(), reply.headers):
        assert (echoed["x-badge"], echoed["x-team"]) == ("[REDACTED]", team)


def serving_only(*models, status, refusal):
    async def answer(exchange):
        if any(model in exchange.target or model.encode() in exchange.body for model in models):
            await exchange.reply(MESSAGE | {"candidates": [{"finishReason": "STOP"}]})
        else:
            await exchange.reply({"error": {"message": refusal}}, status)

    return answer


@pytest.mark.parametrize(
    ("status", "refusal"),
    [
        (400, "anthropic_messages: Invalid model name passed in model=claude-haiku-4-5."),
        (401, "key not allowed to access model. This key can only access models=['a']"),
        (403, "team not allowed to access model. This team can only access models=['a']"),
        (404, "The model `claude-haiku-4-5` does not exist or you do not have access to it."),
    ],
)
async def test_a_model_that_the_server_lacks_is_replaced_and_no_other(connect, status, refusal):
    proxy = await connect(serving_only("team/main", "team/small", status=status, refusal=refusal))

    for model in ("claude-haiku-4-5", "claude-haiku-4-5", "team/small"):
        reply = await proxy.agent.post("/v1/messages", json={"model": model})
        assert reply.status_code == 200

    asked = [json.loads(request.body)["model"] for request in proxy.seen]
    assert asked == ["claude-haiku-4-5", "team/main", "team/main", "team/small"]
    assert [(call.asked, call.error) for call in proxy.meter.calls] == [
        (m, None) for m in asked[1:]
    ]
    assert not proxy.fatal.done()


async def test_googles_api_has_the_model_in_its_path(connect):
    refusal = "models/gemini-2.5-flash is not found for API version v1beta"
    proxy = await connect(serving_only("team/main", status=404, refusal=refusal), antigravity)

    reply = await proxy.agent.post("/v1beta/models/gemini-2.5-flash:generateContent", json={})

    assert reply.status_code == 200
    assert proxy.seen[-1].target == "/v1beta/models/team/main:generateContent?v=1"


@pytest.mark.parametrize(
    ("model", "refusal"), [("side", "prompt is too long"), ("team/main", "Invalid model name")]
)
async def test_any_other_refusal_reaches_the_agent(connect, model, refusal):
    proxy = await connect(serving_only(status=400, refusal=refusal))

    reply = await proxy.agent.post("/v1/messages", json={"model": model})

    assert (reply.status_code, reply.json()["error"]["message"]) == (400, refusal)
    assert len(proxy.seen) == len(proxy.meter.calls) == 1


async def test_a_bad_key_is_fatal_for_a_side_model_too(connect):
    proxy = await connect(serving_only(status=401, refusal="bad key"))

    await proxy.agent.post("/v1/messages", json={"model": "side"})

    assert proxy.fatal.result().code is Code.KEY_REJECTED


@pytest.mark.parametrize(
    ("in_body", "headers", "model", "usd"),
    [
        ("claude-haiku-4-5", {}, "claude-haiku-4-5", 0.001),
        ("team/main", {"model-name": "anthropic/claude-haiku-4-5"}, "claude-haiku-4-5", 0.001),
        ("claude-haiku-4-5", {"response-cost": "2.5e-05"}, "claude-haiku-4-5", 0.000025),
        ("claude-haiku-4-5", {"response-cost": "0.0"}, "claude-haiku-4-5", 0.001),
        ("claude-haiku-4-5", {"response-cost": "-1"}, "claude-haiku-4-5", 0.001),
        ("team/main", {"model-name": "azure/mine", "response-cost": "0.5"}, "team/main", 0.5),
        (
            "team/main",
            {"model-name": "ollama/gpt-oss-120b", "response-cost": "nan"},
            "team/main",
            None,
        ),
    ],
)
async def test_an_alias_costs_what_its_reply_says(connect, in_body, headers, model, usd):
    headers = {f"x-litellm-{name}": value for name, value in headers.items()}

    async def answer(exchange):
        if len(proxy.seen) == 1:
            await exchange.reply({"error": {"message": "try again"}}, 500)
        else:
            await exchange.reply(MESSAGE | {"model": in_body}, headers=headers)

    proxy = await connect(answer)

    await proxy.agent.post("/v1/messages", json={})

    assert proxy.meter.calls[-1].model == model
    assert proxy.meter.cost_usd == (usd and pytest.approx(usd))
