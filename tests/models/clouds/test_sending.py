import json
import logging
import time

import pytest

from pytest_reeval import secret
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.transport import ModelRequest, Receiver, forward, forward_unmetered
from pytest_reeval.network.connection import Connection
from pytest_reeval.network.connector import Connector

from .routing import route_to
from .stand_ins import API_KEY, STAND_INS, chunk_message, event_stream, exception_message

CLAUDE, GPT = "anthropic/claude-sonnet-5-6", "openai/gpt-5.5"
GEMINI = "google/gemini-3.8-flash"
PLACE = "projects/acme-evals/locations/global/publishers"
HELLO = {"max_tokens": 10, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def send(variables):
    """`await send(cloud, path, body)` is the reply that an agent gets to a request for Claude."""

    async def send(cloud, path, body, *headers, meter=None, **settings):
        route = route_to(CLAUDE, cloud.config | settings)
        body = json.dumps(body | {"model": route.model}).encode()
        request, reply = ModelRequest.of(route, path, body, variables), bytearray()
        request.headers.extend(headers)

        async def head(head):
            pass

        async def data(chunk):
            reply.extend(chunk)

        connection, receiver = Connection(Connector({})), Receiver(head, data)
        try:
            if "count_tokens" in path:
                await forward_unmetered(request, connection, receiver)
            else:
                await forward(request, connection, meter or Meter(), receiver)
        finally:
            connection.close()
        return reply.decode()

    return send


@pytest.mark.parametrize(
    ("kind", "model", "path"),
    [
        ("bedrock", CLAUDE, "/model/us.anthropic.claude-sonnet-5-6/invoke"),
        ("bedrock", GPT, "/openai/v1/responses"),
        ("bedrock", "openai/us.openai.gpt-6-sol", "/openai/v1/responses"),
        ("bedrock", "openai/gpt-oss-120b", "/v1/chat/completions"),
        ("vertex", CLAUDE, f"/v1/{PLACE}/anthropic/models/claude-sonnet-5-6:rawPredict"),
        ("vertex", GPT, f"/v1/{PLACE}/openai/v1/responses"),
        ("vertex", GEMINI, f"/v1beta1/{PLACE}/google/models/gemini-3.8-flash:generateContent"),
        ("azure", CLAUDE, "/anthropic/v1/messages"),
        ("azure", GPT, "/openai/v1/chat/completions"),
    ],
)
async def test_a_judge_answers_and_is_metered(signed_in, ask, kind, model, path):
    cloud, meter = signed_in(kind, score=0.25), Meter()

    answer = await ask(cloud, model, meter)

    assert answer.score == 0.25
    assert [request.path for request in cloud.seen] == [path]
    assert meter.calls[0].usage.output == 20
    assert meter.cost_usd > 0


@pytest.mark.parametrize(
    ("kind", "model", "variable"),
    [
        ("bedrock", CLAUDE, "AWS_BEARER_TOKEN_BEDROCK"),
        ("bedrock", "anthropic/anthropic.claude-sonnet-5-6", "AWS_BEARER_TOKEN_BEDROCK"),
        ("bedrock", GPT, "AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex", GEMINI, "GOOGLE_CLOUD_API_KEY"),
        ("azure", CLAUDE, "ANTHROPIC_FOUNDRY_API_KEY"),
        ("azure", GPT, "AZURE_OPENAI_API_KEY"),
        ("azure", GPT, "AZURE_API_KEY"),
    ],
)
async def test_an_api_key_replaces_the_chain(signed_in, ask, variables, kind, model, variable):
    cloud = signed_in(kind)
    variables |= {variable: API_KEY, "ANTHROPIC_API_KEY": "vendors", "OPENAI_API_KEY": "vendors"}

    await ask(cloud, model)

    assert not cloud.issued
    sent = " ".join(cloud.seen[-1].headers.values())
    assert (sent.count(API_KEY), sent.count("vendors")) == (1, 0)


async def test_a_judge_does_without_structured_output_and_remembers_that(signed_in, ask):
    cloud = signed_in("bedrock", score=0.25)

    for _ in range(2):
        answer = await ask(cloud, models={"claude-sonnet-5-6": "anthropic.claude-sonnet-5-6"})

    assert answer.score == 0.25
    assert ["output_config" in request.body for request in cloud.seen] == [True, False, False]


async def test_headers_and_a_query_are_sent_and_signed(signed_in, ask, variables):
    cloud = signed_in("bedrock")
    variables["TEAM"] = "blue"
    headers = {"X-Amzn-Bedrock-GuardrailVersion": "1", "X-Amz-Team": secret("TEAM")}

    await ask(cloud, headers=headers, base_url=f"{cloud.url}/?via=a%20b")

    (request,) = cloud.seen
    assert (request.headers["x-amz-team"], request.query) == ("blue", "via=a%20b")
    assert request.headers["x-amzn-bedrock-guardrailversion"] == "1"


async def test_an_authorization_header_replaces_the_chain(start_cloud, ask):
    cloud = start_cloud("bedrock")

    await ask(cloud, headers={"Authorization": f"Bearer {API_KEY}"})

    assert cloud.seen[0].headers["authorization"] == f"Bearer {API_KEY}"


async def test_the_user_and_not_the_agent_chooses_who_pays(signed_in, send, variables):
    cloud = signed_in("vertex")
    variables["GOOGLE_CLOUD_QUOTA_PROJECT"] = "ours"

    await send(cloud, "/v1/messages", HELLO, (b"X-Goog-User-Project", b"another"))

    assert cloud.seen[0].headers["x-goog-user-project"] == "ours"


@pytest.mark.parametrize("kind", STAND_INS)
async def test_tokens_are_counted(signed_in, send, kind):
    reply = await send(signed_in(kind), "/v1/messages/count_tokens?beta=true", {"messages": []})

    assert json.loads(reply)["input_tokens"] == 100


async def test_only_betas_that_the_cloud_knows_are_sent(signed_in, send):
    cloud = signed_in("bedrock")
    betas = b"advanced-tool-use-2025-11-20, context-management-2025-06-27,new-thing-2027-01-01"
    body = HELLO | {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}

    await send(cloud, "/v1/messages", body, (b"Anthropic-Beta", betas))

    assert cloud.seen[0].body["anthropic_beta"] == ["tool-search-tool-2025-10-19"]
    assert len(cloud.model.requests) == 1


async def test_a_retry_is_signed_anew(signed_in, ask):
    cloud = signed_in("bedrock")

    def throttle(request):
        time.sleep(1)
        return cloud.error(429, "Too many tokens, please wait.", "ThrottlingException")

    cloud.refusals = [throttle]

    await ask(cloud)

    assert len({request.headers["x-amz-date"] for request in cloud.seen}) == 2


async def test_a_limit_that_the_budget_lowered_is_what_is_signed(signed_in, ask, budget):
    cloud = signed_in("bedrock")
    budget.limits = [2000]

    await ask(cloud, meter=Meter(budget))

    assert cloud.model.requests[0].body["max_tokens"] == 2000


@pytest.mark.parametrize(
    ("name", "message", "reason"),
    [
        ("throttlingException", "Too many requests.", "busy"),
        ("serviceUnavailableException", "Bedrock is unable to process your request.", "busy"),
        ("modelStreamErrorException", "Something broke.", "outage"),
    ],
)
async def test_an_exception_in_a_stream_is_retried(signed_in, send, name, message, reason):
    cloud, meter = signed_in("bedrock"), Meter()
    cloud.refusals = [lambda _: event_stream(exception_message(name, message))]

    reply = await send(cloud, "/v1/messages", HELLO | {"stream": True}, meter=meter)

    assert (meter.calls[0].reason, meter.calls[1].usage.output) == (reason, 20)
    assert reply.startswith("event: message_start\n")


async def test_a_context_that_is_full_is_known_as_that(signed_in, send):
    cloud, meter = signed_in("bedrock"), Meter()
    cloud.refusals = [lambda _: cloud.error(400, "Input is too long for requested model.")]

    reply = await send(cloud, "/v1/messages", HELLO, meter=meter)

    assert meter.calls[0].reason == "context"
    assert json.loads(reply)["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("kind", STAND_INS)
async def test_echoed_credentials_go_no_further(signed_in, ask, traced, caplog, kind):
    caplog.set_level(logging.DEBUG)
    cloud = signed_in(kind)

    def echo(request):
        return cloud.error(422, " ".join(v for n, v in request.headers.items() if "a" in n))

    cloud.refusals = [echo]

    with pytest.raises(ReevalError, match="REDACTED") as raised:
        await ask(cloud)

    assert raised.value.code is Code.JUDGE_FAILED
    shown = " ".join([raised.value.message, caplog.text, *traced])
    assert [secret for secret in cloud.secrets if secret in shown] == []


async def test_credentials_are_masked_inside_an_event_streams_base64(signed_in, send):
    cloud = signed_in("bedrock")

    def echo(request):
        ping = {"type": "ping", "token": request.headers["x-amz-security-token"]}
        return event_stream(chunk_message(ping), chunk_message({"type": "message_stop"}))

    cloud.refusals = [echo]

    assert '"token": "[REDACTED]"' in await send(cloud, "/v1/messages", HELLO | {"stream": True})
