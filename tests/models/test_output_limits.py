"""Lowering a request's output limit, and knowing when a reply has reached it."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
from anthropic.types import Message, RawMessageDeltaEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsNonStreaming
from google.genai.types import GenerateContentResponse, GenerationConfig
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import ResponseIncompleteEvent
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from pytest_reeval.models.meter import Meter
from pytest_reeval.models.transport import ModelRequest, fetch
from pytest_reeval.models.worst_case import PromptCounts
from pytest_reeval.network.connection import Connection
from pytest_reeval.network.connector import Connector
from pytest_reeval.spec.models import Route
from pytest_reeval.testing import ScriptedModel

from ..judge.test_parsing import as_typed
from .test_replies import CHUNK, CLAUDE, RESPONSE, read_events, valid

LIMIT = 600
CHAT = {"model": "m", "messages": []}


def route_to(api, provider=None, model="m"):
    return Route(api=api, provider=provider or api, model=model, base_url="", key_variable="K")


async def lowered(budget, route, request):
    budget.limits = [LIMIT]
    async with Meter(budget).request(route, json.dumps(request).encode()) as metered:
        sent = json.loads(metered.body)
    assert PromptCounts().worst_case("m", metered.body, sent).limit == LIMIT
    return sent


@pytest.mark.parametrize(
    ("api", "params", "request_"),
    [
        ("anthropic", MessageCreateParamsNonStreaming, CHAT | {"max_tokens": 9000}),
        (
            "anthropic",
            MessageCreateParamsNonStreaming,
            CHAT | {"max_tokens": 100, "fallbacks": [{"model": "n", "max_tokens": 9000}]},
        ),
        ("openai", CompletionCreateParamsNonStreaming, CHAT),
        ("openai", CompletionCreateParamsNonStreaming, CHAT | {"max_tokens": 9000}),
        ("openai", ResponseCreateParamsNonStreaming, {"model": "m", "input": "Hi"}),
    ],
)
async def test_a_lowered_request_is_what_the_sdk_would_send(budget, api, params, request_):
    sent = await lowered(budget, route_to(api), request_)
    assert as_typed(params, sent) == sent


@pytest.mark.parametrize("request_", [{}, {"generation_config": {"max_output_tokens": 9000}}])
async def test_and_so_is_geminis(budget, request_):
    (config,) = (await lowered(budget, route_to("google"), request_)).values()
    assert GenerationConfig.model_validate(config).max_output_tokens == LIMIT


@pytest.mark.parametrize(
    ("provider", "model", "key"),
    [
        ("azure", "gpt-5.5", "max_completion_tokens"),
        ("openai", "claude-sonnet-4-5", "max_tokens"),
        ("groq", "openai/gpt-oss-20b", "max_tokens"),
    ],
)
async def test_only_openais_models_get_the_limit_under_its_new_name(budget, provider, model, key):
    assert await lowered(budget, route_to("openai", provider, model), CHAT) == CHAT | {key: LIMIT}


def incomplete(details):
    response = RESPONSE | {"status": "incomplete", "incomplete_details": details}
    event = {"type": "response.incomplete", "sequence_number": 1, "response": response}
    return valid(ResponseIncompleteEvent, event)


def chunk(reason):
    choice = {"index": 0, "delta": {}, "finish_reason": reason}
    return valid(ChatCompletionChunk, CHUNK | {"choices": [choice]})


def candidate(reason):
    return valid(GenerateContentResponse, {"candidates": [{"finishReason": reason}]})


DELTA = {"type": "message_delta", "usage": {"output_tokens": 1}}


@pytest.mark.parametrize(
    ("api", "event", "reached"),
    [
        ("anthropic", valid(Message, CLAUDE | {"stop_reason": "max_tokens"}), True),
        ("anthropic", valid(Message, CLAUDE | {"stop_reason": "tool_use"}), False),
        (
            "anthropic",
            valid(RawMessageDeltaEvent, DELTA | {"delta": {"stop_reason": "max_tokens"}}),
            True,
        ),
        ("openai", chunk("length"), True),
        ("openai", chunk("stop"), False),
        ("openai", incomplete({"reason": "max_output_tokens"}), True),
        ("openai", incomplete(None), True),
        ("openai", incomplete({"reason": "content_filter"}), False),
        ("google", candidate("MAX_TOKENS"), True),
        ("google", candidate("CONTINUATION"), True),
        ("google", candidate("STOP"), False),
    ],
)
def test_each_api_says_that_the_limit_was_reached(api, event, reached):
    assert read_events(api, [event]).reached_limit is reached


def used(tokens):
    return {"usage": {"prompt_tokens": 1, "completion_tokens": tokens}}


@pytest.mark.parametrize(
    ("status", "reply", "was_cut"),
    [
        (400, {"error": {"message": "max_tokens or model output limit was reached."}}, True),
        (200, {"error": {"message": "Token limit reached"}, **used(LIMIT)}, True),
        (200, {"status": "completed", **used(LIMIT)}, True),
        (200, {"status": "completed", **used(LIMIT - 1)}, False),
    ],
)
async def test_a_cut_that_comes_as_an_error_or_unmarked_is_known(budget, status, reply, was_cut):
    budget.limits = [LIMIT]
    async with Meter(budget).request(route_to("openai", model="gpt-5"), b"{}") as metered:
        metered.begin(status, {})
        metered.feed(json.dumps(reply).encode())
    assert (metered.was_cut_short, metered.call.error) == (was_cut, None)
    assert budget.settled[0][1] > 0


@pytest.mark.parametrize(("path", "least"), [("responses", 512), ("responses/compact", 128_000)])
async def test_a_path_that_takes_no_limit_is_never_given_one(budget, path, least):
    with ScriptedModel() as model, closing(Connection(Connector({}))) as connection:
        route = replace(route_to("openai"), base_url=model.url, key_required=False)
        request = ModelRequest.of(route, f"/v1/{path}", b'{"model": "m", "input": "Hi"}', {})
        await fetch(request, connection, Meter(budget), timeout=60)
    assert budget.need["lowered"][0] == least
