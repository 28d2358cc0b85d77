"""A plain model, through a real run, in each wire format."""

import json

import pytest
from anthropic.types import MessageCreateParams
from google.genai import types as google
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from pytest_reeval.testing import ScriptedModel

MODELS = ("openai/gpt-5.5", "anthropic/claude-sonnet-4-5", "google/gemini-2.5-pro")
EVAL = """
shop = mcp.mock([{"name": "price", "parameters": {"of": "string"}, "returns": "12 kr"}])
house = skill.inline("house", description="Greets in style.", content="Say Ahoy.")
environment = Environment("e", mcp={"shop": shop}, skills=house, rules="Be brief.")

@pytest.mark.reeval(environment=environment)
async def test_works(c):
    turn = await c.send("Go.")
    assert turn.text == "Done it."
    assert turn.called_in_order("skill", "mcp__shop__price", "write", "read")
    assert turn.called_mcp("shop", "price", {"of": "tea"})
    assert turn.usage.total > 0
    assert (await c.send("Again.")).ran("cat a.txt")
"""
SCRIPT = [
    [
        {"parallel": [{"skill": "house"}, {"mcp": {"tool": "shop/price", "input": {"of": "tea"}}}]},
        {"tool": {"name": "shell", "input": {"command": 7}}},
        {"write": {"a.txt": "first"}},
        {"read": "a.txt"},
        {"reply": "Done it."},
    ],
    [{"exec": "cat a.txt"}],
]


def exhaust(value):
    """The SDKs' types check an iterable only as it is read."""
    if not isinstance(value, str) and hasattr(value, "__iter__"):
        for each in value.values() if isinstance(value, dict) else value:
            exhaust(each)


def check_against_the_sdk(request):
    body = request.body
    if "contents" in body:
        for content in (*body["contents"], body["systemInstruction"]):
            google.Content.model_validate(content)
        google.Tool.model_validate(*body["tools"])
    else:
        shape = MessageCreateParams if "system" in body else CompletionCreateParamsNonStreaming
        adapter = TypeAdapter(shape)
        exhaust(adapter.validate_python(body))


def test_it_uses_its_tools_in_every_wire_format(project):
    project.evals(EVAL)
    with ScriptedModel(SCRIPT, workspace=".") as model:
        model.fail(503, times=1)
        harnesses = [{"kind": "model", "model": name, "base_url": model.url} for name in MODELS]
        project.config(json.dumps({"sandbox": {"kind": "fake"}, "harness": harnesses}))
        result = project.run("--reeval-allow-unsandboxed")

    assert result.outcomes == {"passed": 3}
    last = {request.path: request for request in model.requests}
    assert len(last) == 3
    for request in last.values():
        check_against_the_sdk(request)
        for text in ("Be brief.", "Greets in style.", "Say Ahoy.", "12 kr", "takes text for"):
            assert text in request.text


@pytest.mark.parametrize(("status", "code"), [(401, "KEY_REJECTED"), (400, "PROVIDER_FAILED")])
def test_a_providers_refusal_is_an_infra_error(project, status, code):
    project.config("sandbox: {kind: fake}")
    project.evals(EVAL)
    with ScriptedModel() as model:
        model.fail(status)
        flags = f"--reeval-model={MODELS[0]}", f"--reeval-base-url={model.url}"
        result = project.run("--reeval-allow-unsandboxed", *flags)

    assert (result.code, result.attempt["error"]["code"]) == (3, code)
