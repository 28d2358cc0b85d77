import json
from http.server import BaseHTTPRequestHandler

import pytest

from pytest_reeval import bedrock, claude_code, codex
from pytest_reeval.cli.online import OUTPUT_TOKENS, try_model
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS
from pytest_reeval.testing import ScriptedModel
from tests.support import free_port

KEY = "sk-test-Zq81mVx04LpT7hRw"
EVAL = "async def test_a(c):\n    assert await c.exec('true')\n"


async def cause_of(harness):
    variables = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "CLOUD_KEY"), KEY)
    problem = await try_model(*harness.routes(DEFAULT_GATEWAYS), variables, responses=False)
    assert not problem or problem.fix
    return problem and problem.cause


@pytest.mark.parametrize(
    ("status", "said", "cause"),
    [
        (401, "invalid x-api-key", "bad_key"),
        (400, "API key not valid. Please pass a valid API key.", "bad_key"),
        (403, "Your API key does not have permission to use the specified resource.", "no_access"),
        (403, "Project `proj_1` does not have access to model `gpt-5.5`", "no_access"),
        (401, "You have insufficient permissions. Missing scopes: model.request.", "no_access"),
        (
            401,
            "key not allowed to access model. This key can only access models=['a']",
            "no_access",
        ),
        (403, "Country, region, or territory not supported", "no_access"),
        (404, "The model `gpt-9` does not exist or you do not have access to it.", "wrong_model"),
        (400, "Invalid model name passed in model=corp", "wrong_model"),
        (400, "openai/gpt-9 is not a valid model ID", "wrong_model"),
        (400, "Your credit balance is too low to access the Anthropic API.", "no_credit"),
        (429, "Rate limit reached", "busy"),
        (502, "Bad gateway", "unreachable"),
        (
            400,
            "Could not finish: max_tokens or model output limit was reached.",
            None,
        ),
        (400, "Something else", "other"),
    ],
)
async def test_refusals_are_told_apart(status, said, cause):
    with ScriptedModel() as model:
        model.fail(status, message=said)
        assert await cause_of(codex("gpt-5.5", base_url=model.url)) == cause
    assert len(model.requests) == 1 or status == 502


@pytest.mark.parametrize(
    ("status", "said", "cause"),
    [
        (403, "The security token included in the request is expired", "bad_key"),
        (400, "The provided model identifier is invalid.", "wrong_model"),
        (403, "User: ci is not authorized to perform: bedrock:InvokeModel", "no_access"),
    ],
)
async def test_a_clouds_refusals_are_told_apart(http_server, status, said, cause):
    class Bedrock(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"message": said}).encode())

    url = f"http://127.0.0.1:{http_server(Bedrock).server_port}"
    cloud = bedrock(region="us-east-1", base_url=url, key="CLOUD_KEY")

    assert await cause_of(claude_code("sonnet", gateway=cloud)) == cause


async def test_a_server_that_is_not_there():
    harness = codex("gpt-5.5", base_url=f"http://127.0.0.1:{free_port()}")
    assert await cause_of(harness) == "unreachable"


def test_each_model_gets_one_tiny_request_and_a_login_gets_none(project, ask, monkeypatch):
    for name in "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY":
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", KEY[::-1])
    # The questions' model has the judge's address. Any other would be asked through this dead port.
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
    with ScriptedModel(key=KEY) as model, ScriptedModel() as refusing:
        refusing.fail(401, message=f"Incorrect API key provided: {KEY}")
        at = f"base_url: '{model.url}'"
        project.config(f"""
            harness:
              - {{kind: claude-code, model: claude-sonnet-4-5, {at}}}
              - {{kind: claude-code, model: opus, {at}, login: {{kind: secret, expose: true}}}}
              - {{kind: codex, model: gpt-5.5, {at}}}
              - {{kind: gemini, model: gemini-2.5-pro, {at}}}
            judge: {{model: openai/gpt-4o, {at}}}
            question: {{model: openai/gpt-4.1}}
            analysis: {{model: anthropic/claude-haiku-4-5, base_url: '{refusing.url}'}}
        """)
        project.evals(EVAL)

        ask("doctor")
        assert not model.requests
        code, envelope = ask("doctor", "--online")

    assert sorted((request.model, request.path) for request in model.requests) == [
        ("claude-sonnet-4-5", "/v1/messages"),
        ("gemini-2.5-pro", "/v1beta/models/gemini-2.5-pro:generateContent"),
        ("gpt-4.1", "/v1/chat/completions"),
        ("gpt-4o", "/v1/chat/completions"),
        ("gpt-5.5", "/v1/responses"),
    ]
    assert all(f"okens': {OUTPUT_TOKENS}" in str(request.body) for request in model.requests)
    found = [(c["status"], c["cause"]) for c in envelope["data"]["checks"] if c["check"] == "model"]
    assert sorted(found, key=str) == [("fail", "bad_key"), *[("ok", None)] * 5, ("warn", None)]
    assert code == 1
    assert KEY not in str(envelope)


def test_a_token_is_not_tried_as_a_judges_key(project, ask, monkeypatch):
    monkeypatch.setenv("PLAN", KEY)
    with ScriptedModel() as model:
        project.config(f"""
            harness: {{kind: claude-code, model: opus, login: {{name: PLAN, expose: true}}}}
            judge: {{model: anthropic/claude-haiku-4-5, key: PLAN, base_url: '{model.url}'}}
        """)
        project.evals(EVAL)

        code, envelope = ask("doctor", "--online")

    assert (code, model.requests) == (1, [])
    assert "PLAN holds a subscription's token" in str(envelope)
