"""The scripted model, as the vendors' own SDKs see it."""

import json
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest
from google import genai
from google.genai import errors as google_errors
from google.genai import types as google_types

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.testing import ScriptedModel

SHELL = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
VERDICT = {"type": "object", "properties": {"reason": {"type": "string"}, "score": {}}}
SCRIPT = [
    [
        {"reasoning": "Hmm."},
        {"reply": "On it."},
        {"parallel": [{"exec": "ls"}, {"exec": "pwd"}]},
        {"reply": "Voilà."},
    ],
    [{"reply": "Again."}],
]


class Client:
    """`ask` gives (reasoning, text, calls, (all input, cached, output)), and keeps history."""

    def __init__(self, url, streamed):
        self.streamed = streamed
        self.history = []
        self.sdk = self.connect(url)

    def say(self, text):
        self.history.append({"role": "user", "content": text})


class Messages(Client):
    def connect(self, url):
        options = {"max_retries": 0, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=url, api_key="key", **options)

    def ask(self, schema=None):
        request = {"model": "m", "max_tokens": 9, "messages": self.history}
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        else:
            request["tools"] = [{"name": "Bash", "input_schema": SHELL}]
        if self.streamed:
            with self.sdk.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = self.sdk.messages.create(**request)
        blocks, usage = [block.to_dict() for block in message.content], message.usage
        calls = [block for block in blocks if block["type"] == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        self.history.append({"role": "assistant", "content": blocks})
        if calls:
            results = [{"type": "tool_result", "tool_use_id": call["id"]} for call in calls]
            self.history.append({"role": "user", "content": results})
        cached = usage.cache_read_input_tokens
        return (
            *("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text")),
            [call["input"] for call in calls],
            (usage.input_tokens + cached, cached, usage.output_tokens),
        )


class Chat(Client):
    def connect(self, url):
        options = {"max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{url}/v1", api_key="key", **options)

    def ask(self, schema=None):
        request = {"model": "m", "messages": self.history}
        if schema:
            named = {"name": "verdict", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
        else:
            function = {"name": "Bash", "parameters": SHELL}
            request["tools"] = [{"type": "function", "function": function}]
        if self.streamed:
            request["stream_options"] = {"include_usage": True}
            with self.sdk.chat.completions.stream(**request) as stream:
                completion = stream.get_final_completion()
        else:
            completion = self.sdk.chat.completions.create(**request)
        message, usage = completion.choices[0].message, completion.usage
        calls = message.tool_calls or []
        self.history.append(message.to_dict())
        self.history += [{"role": "tool", "tool_call_id": c.id, "content": ""} for c in calls]
        return (
            getattr(message, "reasoning_content", ""),
            message.content,
            [json.loads(call.function.arguments) for call in calls],
            (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
            ),
        )


class Responses(Chat):
    def ask(self, schema=None):
        request = {"model": "m", "input": self.history}
        if schema:
            request["text"] = {"format": {"type": "json_schema", "name": "v", "schema": schema}}
        else:
            request["tools"] = [{"type": "function", "name": "Bash", "parameters": SHELL}]
        if self.streamed:
            with self.sdk.responses.stream(**request) as stream:
                deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
                response = stream.get_final_response()
            assert "".join(deltas) == response.output_text
        else:
            response = self.sdk.responses.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        self.history += [item.to_dict(warnings=False) for item in response.output]
        for call in calls:
            result = {"type": "function_call_output", "call_id": call.call_id, "output": ""}
            self.history.append(result)
        usage = response.usage
        return (
            "".join(item.summary[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [json.loads(call.arguments) for call in calls],
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
        )


class Gemini(Client):
    def connect(self, url):
        return genai.Client(api_key="key", http_options={"base_url": url})

    def say(self, text):
        self.history.append(google_types.UserContent(text))

    def ask(self, schema=None):
        shell = {"function_declarations": [{"name": "Bash", "parameters_json_schema": SHELL}]}
        config = {"response_json_schema": schema} if schema else {"tools": [shell]}
        request = {"model": "m", "contents": self.history, "config": config}
        if self.streamed:
            chunks = list(self.sdk.models.generate_content_stream(**request))
        else:
            chunks = [self.sdk.models.generate_content(**request)]
        assert chunks[-1].candidates[0].finish_reason == "STOP"
        parts = [part for chunk in chunks for part in chunk.parts]
        calls = [part.function_call for part in parts if part.function_call]
        self.history.append(google_types.ModelContent(parts))
        for call in calls:
            self.say(google_types.Part.from_function_response(name=call.name, response={}))
        usage = chunks[-1].usage_metadata
        return (
            "".join(part.text for part in parts if part.thought),
            "".join(part.text or "" for part in parts if not part.thought),
            [call.args for call in calls],
            (
                usage.prompt_token_count,
                usage.cached_content_token_count,
                usage.candidates_token_count,
            ),
        )


@pytest.fixture
def model():
    with ScriptedModel(SCRIPT, score=0.25, key="key") as model:
        yield model


@pytest.fixture(params=[Messages, Chat, Responses, Gemini])
def api(request):
    return request.param


@pytest.fixture(params=["streamed", "whole"])
def client(request, api, model):
    client = api(model.url, request.param == "streamed")
    client.say("Go.")
    yield client
    client.sdk.close()


def test_a_conversation(client, model):
    usage = (140, 40, 20)

    assert client.ask() == ("Hmm.", "On it.", [{"command": "ls"}, {"command": "pwd"}], usage)
    assert client.ask() == ("", "Voilà.", [], usage)
    for prompt in ("Two.", "Three."):
        client.say(prompt)
        assert client.ask() == ("", "Again.", [], usage)
    last = model.requests[-1]
    assert (last.model, last.streamed) == ("m", client.streamed)
    assert all(said in last.text for said in ("Go.", "pwd", "Three."))


def test_a_judge_gets_the_score(client, model):
    assert json.loads(client.ask(VERDICT)[1]) == {"reason": "Scripted.", "score": 0.25}
    model.score = lambda request: 0.5 if "Go." in request.text else 0
    assert json.loads(client.ask(VERDICT)[1])["score"] == 0.5


def test_faults(client, model):
    refused = (anthropic.APIStatusError, openai.APIStatusError, google_errors.APIError)
    model.fail(429, after=1, times=1, retry_after=7)
    client.ask()
    with pytest.raises(refused, match="scripted failure 429") as raised:
        client.ask()
    assert raised.value.response.headers["retry-after"] == "7"

    model.cut(times=1)
    with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
        client.ask()
    assert client.ask()[1] == "Voilà."

    model.key = "another"
    with pytest.raises(refused, match="scripted failure 401"):
        client.ask()


def function(name, *required, **optional):
    properties = {**dict.fromkeys(required, {"type": "string"}), **optional}  # noqa: RUF024
    parameters = {"properties": properties, "required": required}
    return {"type": "function", "name": name, "parameters": parameters}


def post(model, tools, *said):
    body = {"model": "m", "tools": tools, "input": [{"role": r, "content": c} for r, c in said]}
    return httpx.post(f"{model.url}/v1/responses", json=body, trust_env=False, verify=False)


EXEC_COMMAND = function("exec_command", "cmd")


@pytest.mark.parametrize(
    ("step", "tools", "expected"),
    [
        (
            {"exec": "ls"},
            [function("bash", "command", "description")],
            {"arguments": '{"command": "ls", "description": "Scripted."}'},
        ),
        (
            {"exec": "ls"},
            [{"type": "custom", "name": "exec"}],
            {"input": 'text(await tools.exec_command({"cmd": "ls"}))'},
        ),
        (
            {"write": {"a": "x"}},
            [EXEC_COMMAND, function("create", "path", "file_text")],
            {"name": "create", "arguments": '{"path": "/ws/a", "file_text": "x"}'},
        ),
        (
            {"write": {"a": "x\n"}},
            [EXEC_COMMAND, {"type": "custom", "name": "apply_patch"}],
            {"input": "*** Begin Patch\n*** Add File: /ws/a\n+x\n*** End Patch\n"},
        ),
        (
            {"write": {"a b": "$x"}},
            [EXEC_COMMAND],
            {"arguments": json.dumps({"cmd": "mkdir -p /ws && printf %s '$x' > '/ws/a b'"})},
        ),
        (
            {"skill": "house"},
            [function("activate_skill", "name")],
            {"arguments": '{"name": "house"}'},
        ),
        (
            {"skill": "house"},
            [EXEC_COMMAND],
            {"arguments": '{"cmd": "cat /home/x/.agents/skills/house/SKILL.md"}'},
        ),
        (
            {"mcp": "demo/echo"},
            [{"type": "tool_search", "execution": "client"}],
            {"type": "tool_search_call", "arguments": {"query": "echo"}},
        ),
        ({"mcp": "demo/echo"}, [function("echo"), function("demo-echo")], {"name": "demo-echo"}),
        (
            {"mcp": "demo/echo"},
            [{"type": "namespace", "name": "mcp__demo", "tools": [function("echo")]}],
            {"name": "echo", "namespace": "mcp__demo"},
        ),
        (
            {"tool": {"name": "odd", "input": {"a": 1}}},
            [function("odd")],
            {"arguments": '{"a": 1}'},
        ),
    ],
)
def test_a_step_becomes_whichever_tool_is_offered(step, tools, expected):
    listing = ("developer", "Skills: house (r0/house/SKILL.md) `r0` = `/home/x/.agents/skills`")
    with ScriptedModel([[step]], workspace="/ws") as model:
        response = post(model, tools, listing, ("user", "Go.")).json()

    openai.types.responses.Response.model_validate(response)
    (call,) = response["output"]
    assert {key: call[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        ([("user", "make tea")], "Tea."),
        ([("user", "make green tea")], "Green."),
        ([("user", "make tea"), ("assistant", "Tea."), ("user", "thanks")], "Second."),
        ([("developer", "tea"), ("user", "<system-reminder>tea</system-reminder>")], "First."),
    ],
)
def test_a_phrase_in_this_turns_prompt_picks_the_steps(said, answer):
    when = {"tea": [{"reply": "Tea."}], "green tea": [{"reply": "Green."}]}
    with ScriptedModel([[{"reply": "First."}], [{"reply": "Second."}]], when=when) as model:
        (message,) = post(model, [EXEC_COMMAND], *said).json()["output"]

    assert message["content"][0]["text"] == answer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": [[{"mcp": "a/b"}]]}, 'needs the MCP tool "a/b", but the agent offers only: x'),
        ({"when": {"tea": []}}, "the prompt has none of the phrases ['tea']"),
    ],
)
def test_a_request_that_the_script_cannot_answer(options, message):
    with ScriptedModel(**options) as model:
        response = post(model, [function("x")], ("user", "Go."))

    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_mistake_in_a_script():
    with pytest.raises(ReevalError, match=r'"wrte" in script\[0\]\[0\] in ScriptedModel.*"write"'):
        ScriptedModel([[{"wrte": {}}]])


def test_importing_it_needs_neither_docker_nor_pytest():
    check = "import sys, pytest_reeval.testing; print({'docker', 'pytest'} & sys.modules.keys())"

    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
