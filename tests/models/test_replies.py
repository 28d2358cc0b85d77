import json
from dataclasses import astuple

import pytest
from anthropic.types import Message, RawMessageDeltaEvent, RawMessageStartEvent
from google.genai.types import GenerateContentResponse
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseCompletedEvent

from pytest_reeval.common.usage import Usage
from pytest_reeval.models.apis import FORMATS, reader

from ..seeded import seeded


def valid(sdk_type, data):
    """The data, provided that the vendor's own SDK knows every field of it."""

    def check(value):
        assert not getattr(value, "model_extra", None)
        for name in getattr(type(value), "model_fields", ()):
            check(getattr(value, name))

    check(sdk_type.model_validate(data))
    return data


CLAUDE_USAGE = {
    "input_tokens": 500,
    "cache_read_input_tokens": 400,
    "cache_creation_input_tokens": 100,
    "cache_creation": {"ephemeral_1h_input_tokens": 60, "ephemeral_5m_input_tokens": 40},
    "output_tokens": 50,
    "output_tokens_details": {"thinking_tokens": 20},
}
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "served", "content": []}
CLAUDE = valid(Message, MESSAGE | {"usage": CLAUDE_USAGE})
CLAUDE_EVENTS = [
    valid(
        RawMessageStartEvent,
        {
            "type": "message_start",
            "message": CLAUDE | {"usage": CLAUDE_USAGE | {"output_tokens": 1}},
        },
    ),
    {"type": "ping"},
    valid(
        RawMessageDeltaEvent,
        {
            "type": "message_delta",
            "delta": {},
            "usage": {"output_tokens": 50, "input_tokens": None},
        },
    ),
    {"type": "message_stop"},
]

CHAT_USAGE = {
    "prompt_tokens": 1000,
    "prompt_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 100},
    "completion_tokens": 50,
    "completion_tokens_details": {"reasoning_tokens": 20},
    "total_tokens": 1050,
}
HEAD = {"id": "c", "created": 1, "model": "served", "choices": []}
CHAT = valid(ChatCompletion, HEAD | {"object": "chat.completion", "usage": CHAT_USAGE})
CHUNK = HEAD | {"object": "chat.completion.chunk", "usage": None}
CHAT_EVENTS = [
    valid(ChatCompletionChunk, CHUNK | {"choices": [{"index": 0, "delta": {"content": "hi"}}]}),
    CHUNK | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    valid(ChatCompletionChunk, CHUNK | {"usage": CHAT_USAGE}),
    "[DONE]",
]

RESPONSE = valid(
    Response,
    {
        "id": "r",
        "object": "response",
        "created_at": 1,
        "model": "served",
        "output": [],
        "error": None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 1000,
            "input_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 100},
            "output_tokens": 50,
            "output_tokens_details": {"reasoning_tokens": 20},
            "total_tokens": 1050,
        },
    },
)
RESPONSE_EVENTS = [
    {"type": "response.created", "response": RESPONSE | {"usage": None}},
    valid(
        ResponseCompletedEvent,
        {"type": "response.completed", "sequence_number": 2, "response": RESPONSE},
    ),
]

GEMINI = valid(
    GenerateContentResponse,
    {
        "modelVersion": "served",
        "candidates": [{"finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": 890,
            "toolUsePromptTokenCount": 10,
            "cachedContentTokenCount": 400,
            "candidatesTokenCount": 30,
            "thoughtsTokenCount": 20,
        },
    },
)
GEMINI_EVENTS = [{"candidates": [{}], "usageMetadata": {"promptTokenCount": 890}}, GEMINI]

COUNTED = Usage(input=500, output=50, cache_read=400, cache_write=100, reasoning=20)
COUNTED_BY_GEMINI = Usage(input=500, output=50, cache_read=400, reasoning=20)
STREAMS = [
    ("anthropic", CLAUDE_EVENTS, COUNTED),
    ("openai", CHAT_EVENTS, COUNTED),
    ("openai", RESPONSE_EVENTS, COUNTED),
    ("google", GEMINI_EVENTS, COUNTED_BY_GEMINI),
]


def read(api, data, *, streamed, size=2**20):
    reply = FORMATS[api].reader(streamed=streamed)
    for at in range(0, len(data), size):
        reply.feed(data[at : at + size])
    reply.end()
    return reply


def read_events(api, events, size=2**20):
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    data = "".join(f"data: {text}\r\n\r\n" for text in texts).encode()
    return read(api, data, streamed=True, size=size)


@pytest.mark.parametrize(
    ("api", "whole", "usage"),
    [
        ("anthropic", CLAUDE, COUNTED),
        ("openai", CHAT, COUNTED),
        ("openai", RESPONSE, COUNTED),
        ("google", GEMINI, COUNTED_BY_GEMINI),
        ("google", GEMINI_EVENTS, COUNTED_BY_GEMINI),
    ],
)
def test_whole_replies_are_counted_one_way(api, whole, usage):
    reply = read(api, json.dumps(whole).encode(), streamed=False)
    assert (reply.usage, reply.model, reply.complete, reply.error) == (usage, "served", True, None)


@seeded()
@given(st.sampled_from(STREAMS), st.integers(1, 300))
def test_streams_are_counted_the_same_however_they_are_cut(stream, size):
    api, events, usage = stream
    reply = read_events(api, events, size)
    assert (reply.usage, reply.model, reply.complete, reply.error) == (usage, "served", True, None)


@pytest.mark.parametrize(("api", "events"), [stream[:2] for stream in STREAMS])
def test_a_stream_without_its_final_event_is_incomplete(api, events):
    assert not read_events(api, events[:1]).complete


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded", "message": "Too\nbusy"}}),
        ("openai", {"error": {"message": "Too busy"}}),
        ("openai", {"error": "Too\x1bbusy"}),
        ("openai", {"type": "error", "message": "Too busy"}),
        ("openai", {"type": "response.failed", "response": {"error": {"message": "Too busy"}}}),
        ("google", {"error": {"code": 503, "message": "Too busy"}}),
    ],
)
def test_an_error_event_gives_its_message_on_one_line(api, event):
    assert read_events(api, [event]).error == "Too busy"


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("openai", {"type": "response.incomplete", "response": RESPONSE}),
        ("google", {"promptFeedback": {"blockReason": "SAFETY"}}),
    ],
)
def test_a_model_that_stops_short_has_still_answered(api, event):
    reply = read_events(api, [event])
    assert (reply.complete, reply.error) == (True, None)


def test_reasoning_that_is_only_in_the_total_is_output():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    assert read_events("openai", [{"usage": usage}]).usage == Usage(input=10, output=105)


@pytest.mark.parametrize("api", FORMATS)
def test_an_object_that_is_no_reply_is_incomplete(api):
    assert not read(api, b'{"code": 1302, "msg": "slow down"}', streamed=False).complete


def test_a_choice_that_ends_in_an_error_is_one():
    choice = {"finish_reason": "error", "error": {"message": "Upstream is down"}}
    assert read_events("openai", [{"choices": [choice]}]).error == "Upstream is down"


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(reader, "MAX_EVENT_BYTES", 2**20)
    reply = read("openai", b"data: " + b"x" * 2**21, streamed=True, size=2**16)
    assert reply.error == "a part of the reply is over 1 MiB"


def test_deep_nesting_is_no_reply():
    assert not read("openai", b"[" * 100_000, streamed=False).complete


ODD = st.sampled_from([None, True, -5, 10**30, 1.5, float("nan"), "x", [], [1], {}, {"a": 1}])


def damaged(value):
    """The value, with any of its parts swapped for something odd."""
    if isinstance(value, dict):
        return st.fixed_dictionaries({key: ODD | damaged(part) for key, part in value.items()})
    return st.tuples(*map(damaged, value)) if isinstance(value, list) else st.just(value)


@seeded(200)
@given(st.one_of(st.tuples(st.just(api), damaged(events)) for api, events, _ in STREAMS))
def test_odd_replies_never_give_impossible_counts(stream):
    usage = read_events(*stream).usage or Usage()
    assert all(type(part) is int and part >= 0 for part in astuple(usage))
    assert usage.reasoning <= usage.output
