import json

import pytest

from pytest_reeval.models.meter import Meter
from pytest_reeval.models.refusals import reason_for
from pytest_reeval.spec.models import Route

REFUSALS = {
    "context": [
        (400, "prompt is too long: 213462 tokens > 200000 maximum"),
        (400, "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000"),
        (413, {"type": "request_too_large", "message": "Request exceeds the maximum size"}),
        (400, {"code": "context_length_exceeded", "message": "Please try again."}),
        (200, {"code": "context_length_exceeded", "message": "Adjust your input and try again."}),
        (400, "Your input exceeds the context window of this model."),
        (400, "The input token count (1196265) exceeds the maximum number of tokens allowed"),
        (400, "This model's maximum prompt length is 131072 but the request contains 537812"),
        (400, "Please reduce the length of the messages or completion."),
        (400, "Input is too long for requested model."),
        (400, "prompt token count of 130000 exceeds the limit of 128000"),
        (400, "Your request exceeded model token limit: 262144"),
        (400, "Range of input length should be [1, 129024]"),
        (
            400,
            "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        ),
        (400, "request (9000 tokens) exceeds the available context size (8192 tokens)"),
        (500, "Context size has been exceeded."),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 8192"),
        (400, "litellm.ContextWindowExceededError: litellm.BadRequestError"),
        (400, {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}),
        (400, "too many tokens: total number of tokens in the prompt cannot exceed 4081"),
        (400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
        (400, {"input": ["Hi"], "code": "context_length_exceeded"}),
    ],
    "tool call": [
        (400, {"code": "tool_use_failed", "failed_generation": "rate limit", "message": "No."}),
        (200, {"code": "tool_use_failed", "message": "Failed to call a function."}),
        (500, "error parsing tool call: raw='{\"a\": '"),
        (500, "Failed to parse tool call arguments as JSON"),
        (424, "Model produced invalid sequence as part of ToolUse."),
        (400, 'The "function.arguments" parameter of the code model must be in JSON format.'),
    ],
    "credit": [
        (400, "Your credit balance is too low to access the API."),
        (400, "You have reached your specified API usage limits."),
        (402, "Pay first."),
        (403, "Key limit exceeded (monthly limit)."),
        (429, "Your team has used all available credits or reached its spending limit."),
        (429, {"code": "insufficient_quota", "message": "You exceeded your current quota."}),
        (200, {"code": "insufficient_quota", "message": "You exceeded your current quota."}),
        (429, {"status": "RESOURCE_EXHAUSTED", "details": [{"quotaId": "RequestsPerDayPerModel"}]}),
        (429, "Rate limit reached. Please try again in 2h5m3s."),
    ],
    "busy": [
        (429, "You exceeded your current quota, please check your plan and billing details."),
        (529, "Overloaded"),
        (503, "This model is currently experiencing high demand."),
        (200, {"type": "overloaded_error", "message": "Busy."}),
        (429, "This request would exceed the rate limit. Reduce the prompt length."),
        (400, "Too many tokens, please wait before trying again."),
        (200, {"type": "rate_limit_error", "message": "Slow down."}),
    ],
    "outage": [
        (500, "Oops."),
        (408, "Too slow."),
        (503, "could not allocate KV cache for context size 32768"),
        (504, "context deadline exceeded"),
        (200, {"code": 502, "message": "Lost."}),
    ],
    "unknown": [
        (429, "Request too large for gpt-5 on tokens per min (TPM). Reduce the input tokens."),
        (413, "Request too large for model on tokens per minute (TPM): Limit 6000"),
        (413, "<html>413 Request Entity Too Large</html>"),
        (400, "Invalid message: plot the sales per day, within the spending limit"),
        (400, "Invalid value: 'the credit balance is too low'. Expected an object."),
        (400, "Bad role in [{'role': 'x', 'content': 'Add a rate limit'}]"),
        (400, {"message": "Bad role", "messages": [{"content": "The prompt is too long"}]}),
        (422, {"msg": "Field required", "input": "It exceeds the context window"}),
        (422, "Unknown field near: the context window"),
        (400, "Output blocked by content filtering policy"),
        (400, {"message": "Provider returned error", "code": 400}),
        (400, "Invalid tool_call_id: 7"),
        (404, "No endpoints found that support image input"),
        (200, {"code": "invalid_prompt", "message": "It was flagged."}),
    ],
}


async def reason_of(api, status, body):
    route = Route(api=api, provider=api, model="m", base_url="", key_variable="K")
    async with Meter().request(route, b"{}") as tracker:
        tracker.begin(status, {})
        tracker.feed(json.dumps(body).encode())
    assert tracker.call.error
    return tracker.call.reason


@pytest.mark.parametrize(
    ("reason", "status", "error"), [(r, *each) for r, all in REFUSALS.items() for each in all]
)
async def test_an_error_is_known_by_its_words(reason, status, error):
    body = {"error": error if isinstance(error, dict) else {"message": error}}

    assert await reason_of("openai", status, body) == reason


async def test_a_malformed_call_can_be_how_a_reply_finishes():
    direct = {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}
    choice = {"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}

    assert await reason_of("google", 200, direct) == "tool call"
    assert await reason_of("openai", 200, {"choices": [choice]}) == "tool call"


@pytest.mark.parametrize(
    ("said", "is_full"),
    [
        ("context window: 200k\nTypeError: x is undefined", False),
        ("Codex ran out of room in the model's context window.", True),
        ("Prompt is too long", True),
    ],
)
def test_an_agent_must_say_that_its_context_was_exceeded(said, is_full):
    assert (reason_for(None, said) == "context") is is_full
