"""Subscriptions: how they are declared, and the real CLIs signed in to a vendor's stand-in."""

import json
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler

import pytest

from pytest_reeval import ReevalError, claude_code, codex, company_gateway, openrouter, secret
from pytest_reeval.cli.main import main
from pytest_reeval.testing import ScriptedModel

TOKEN = "at-Zq81mVx04LpT7hRwK3nB9cYe"
"""It is kept in PLAN, so that only its declaration can get it masked."""

LOGIN = "login: {kind: secret, name: PLAN, expose: true}"
MODELS = {"claude-code": "claude-sonnet-4-5", "codex": "gpt-5.5"}
EVAL = "async def test_a(c):\n    await c.send('go')\n    assert await c.exec('true')\n"

LIMITS = {
    "claude-code": (
        429,
        {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-reset": "1893456000",
            "retry-after": "30",
        },
        {"error": {"type": "rate_limit_error", "message": "Rate limited. Please try again later."}},
    ),
    "codex": (
        429,
        {},
        {"error": {"type": "usage_limit_reached", "message": "Reached", "resets_at": 1893456000}},
    ),
}


@pytest.fixture
def vendor(http_server, monkeypatch):
    """`vendor(model)` is a server in front of the model. Like ChatGPT's, it labels no stream."""
    monkeypatch.setenv("PLAN", TOKEN)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if (refusal := self.server.refusal) and self.command == "POST":
                return self.reply(*refusal[:2], json.dumps(refusal[2]).encode())
            inner = HTTPConnection(self.server.model.url.removeprefix("http://"))
            inner.request(self.command, self.path, body, dict(self.headers))
            response = inner.getresponse()
            kind = {"content-type": response.headers["content-type"]}
            self.reply(response.status, {} if "/responses" in self.path else kind, response.read())
            return inner.close()

        do_GET = do_POST

        def reply(self, status, headers, body):
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def start(model):
        server = http_server(Handler)
        server.model, server.refusal = model, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        return server

    return start


def harness(kind, url):
    return f"{{kind: {kind}, model: {MODELS[kind]}, base_url: '{url}', {LOGIN}}}"


def written(project):
    files = (path for path in (project.root / ".reeval").rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).decode(errors="replace")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"login": secret("PLAN")}, "expose=True.*where the agent can read it"),
        ({"login": secret("PLAN", hosts="api.anthropic.com")}, "expose=True"),
        ({"login": secret("PLAN", expose=True, optional=True)}, "no optional"),
        ({"login": TOKEN}, "names the token's variable"),
        ({"login": {"kind": "secret", "name": TOKEN, "expose": True}}, "a variable's name"),
        ({"key": "OTHER_KEY"}, "both login and a key"),
        ({"headers": {"Authorization": secret("OTHER")}}, "an Authorization header"),
        ({"gateway": "openrouter"}, "the gateway openrouter"),
        ({"model": "openai/gpt-5.5"}, "a model of openai"),
    ],
)
def test_a_login_that_cannot_be_kept_to_its_own_use_is_refused(options, problem):
    with pytest.raises(ReevalError, match=problem) as raised:
        claude_code(**{"model": "sonnet", "login": secret("PLAN", expose=True)} | options)
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "variable", "url"),
    [
        (claude_code, "CLAUDE_CODE_OAUTH_TOKEN", "https://api.anthropic.com/v1/x"),
        (codex, "CODEX_ACCESS_TOKEN", "https://chatgpt.com/backend-api/codex/x"),
    ],
)
def test_a_login_goes_to_its_vendor_whatever_gateways_the_config_lists(kind, variable, url):
    listed = [company_gateway("https://llm.example.com", headers={"X-Team": "a"}), openrouter()]

    (route,) = kind("some-model", login=secret(expose=True)).routes(listed)

    assert (route.url("/v1/x"), route.key_variables, route.headers) == (url, (variable,), {})


@pytest.mark.parametrize(
    ("token", "more", "flags", "problem"),
    [
        ("", "", (), "PLAN is not set. Create an access token"),
        ("sk-proj-Zq81mVx04Lp", "", (), 'does not start with "at-"'),
        (f"{TOKEN}\n", "", (), "whitespace"),
        (TOKEN, "judge: {model: openai/gpt-5.5, key: PLAN}", (), "cannot be a key"),
        (TOKEN, "budget: {usd: 9}", ("--reeval-model=corp",), "corp has no known price"),
        (TOKEN, "", ("--reeval-base-url=http://127.0.0.1:1",), "would send PLAN"),
        (TOKEN, "sandbox: {kind: fake}", ("--reeval-allow-unsandboxed",), "default of login"),
    ],
)
def test_a_mistake_stops_the_run_before_any_attempt(
    project, monkeypatch, token, more, flags, problem
):
    monkeypatch.setenv("PLAN", token)
    project.config(f"harness: {harness('codex', 'http://127.0.0.1:1')}\n{more}")
    project.evals(EVAL)

    result = project.run(*flags)

    assert (result.code, result.record) == (2, None)
    assert problem in " ".join(result.out.split())
    assert TOKEN not in result.out


def test_a_dry_run_says_that_dollars_are_notional_and_that_open_egress_is_a_risk(project):
    project.config(f"harness: {{kind: claude-code, model: sonnet, {LOGIN}}}\negress: proxy")
    project.evals(EVAL)

    said = " ".join(project.run("--reeval-dry-run").out.split())

    assert "The dollars of claude-code:sonnet are notional" in said
    assert 'the agent can read PLAN, and egress "proxy"' in said


@pytest.mark.parametrize("kind", MODELS)
def test_two_turns_with_the_token_in_the_cli_alone(
    project, docker_engine, vendor, monkeypatch, kind
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key := "sk-test-7hRwK3nB9cYeZq81")
    monkeypatch.setenv("OPENAI_API_KEY", key)
    project.write("notes.txt", f"token {TOKEN}")
    variable = "CODEX_ACCESS_TOKEN" if kind == "codex" else "CLAUDE_CODE_OAUTH_TOKEN"
    script = [
        [
            {"exec": "env > agent.txt"},
            {"exec": f"grep -az ^{variable}= /proc/$PPID/environ | tr -d '\\0' | tee own.txt"},
        ],
        [{"reply": "Second."}],
    ]
    with ScriptedModel(script, key=TOKEN) as model, ScriptedModel(key=key) as judge:
        project.config(f"""
            harness: {harness(kind, vendor(model).url)}
            judge: {{model: anthropic/claude-haiku-4-5, base_url: '{judge.url}'}}
        """)
        project.evals(f"""
            KEYS = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "CODEX_API_KEY"
            WORK = Environment(
                "work",
                files={{"notes.txt": file("notes.txt")}},
                setup="env > setup.txt",
                env=dict.fromkeys(KEYS, secret("OPENAI_API_KEY", hosts="api.example.com")),
            )

            @pytest.mark.reeval(environment=WORK)
            async def test_a(c):
                await c.send("first")
                assert (await c.send("second")).text == "Second."
                assert "{TOKEN[::-1]}"[::-1] in (await c.exec("cat own.txt")).stdout
                for command in "env", "cat setup.txt", "cat notes.txt", "cat agent.txt":
                    assert "{TOKEN[::-1]}"[::-1] not in (await c.exec(command)).stdout, command
                assert await c.judge("Is it good?")
        """)

        result = project.run("-vv")

    attempt, summary = result.attempt, result.record["summary"]
    assert result.code == 0
    assert {request.headers["authorization"] for request in model.requests} == {f"Bearer {TOKEN}"}
    own_header = (
        ("chatgpt-account-id", "scripted") if kind == "codex" else ("anthropic-beta", "oauth-")
    )
    assert all(own_header[1] in request.headers[own_header[0]] for request in model.requests)
    assert not any("x-api-key" in request.headers for request in model.requests)
    assert "first" in model.requests[-1].text
    assert attempt["usage"]["output"] == model.usage.output * len(model.requests)
    assert (attempt["egress"]["policy"], attempt["egress"]["blocked"]) == ("deny-all", [])
    assert attempt["isNotional"]
    assert 0 < attempt["costUsd"] == summary["notionalUsd"] < summary["costUsd"]
    assert "notional)" in result.out
    assert main(["studio", "build"]) == 0
    pages = [page.read_text("utf-8") for page in project.root.glob(".reeval/studio/**/*.html")]
    assert sum("notional" in page for page in pages) >= 3
    assert "own.txt" in judge.requests[0].text
    assert TOKEN not in result.out + written(project) + repr(judge.requests)


@pytest.mark.parametrize("kind", MODELS)
def test_a_dead_token_and_a_usage_limit_each_stop_the_run_for_a_resume(
    project, docker_engine, vendor, kind
):
    with ScriptedModel(key="another") as model:
        server = vendor(model)
        project.config(f"harness: {harness(kind, server.url)}\nruns: 3\nconcurrency: 1")
        project.evals(EVAL)

        expired = project.run()
        model.key, server.refusal = TOKEN, LIMITS[kind]
        limited = project.resume()
        server.refusal = None
        finished = project.resume()

    for result, code, words in (
        (expired, "KEY_REJECTED", "the token in PLAN has expired"),
        (limited, "OUT_OF_CREDIT", "resets, at 2030-01-01 00:00 UTC"),
    ):
        assert [a["outcome"] for a in result.attempts] == ["infra_error", "skipped", "skipped"]
        assert result.attempts[0]["error"]["code"] == code
        assert words in result.record["stopReason"]
        assert "resume" in result.out
    assert (finished.code, finished.record["summary"]["pass"]) == (0, 3)
    assert TOKEN not in expired.out + limited.out + written(project)


def test_an_agent_judge_signs_in_only_by_a_declaration_of_its_own(project, docker_engine, vendor):
    answer = json.dumps({"reason": "Fine.", "score": 1})
    with ScriptedModel([[{"reply": answer}]], key=TOKEN) as model:
        url = vendor(model).url
        project.config(f"harness: {{kind: fake}}\njudge: {{model: {harness('claude-code', url)}}}")
        project.evals(f"""
            async def test_declared(c):
                await c.send("go")
                assert await c.judge("Is it good?")

            async def test_brought_along(c):
                await c.send("go")
                other = claude_code("sonnet", base_url="{url}", login=secret("OTHER", expose=True))
                assert await c.judge("Is it good?", model=other)
        """)

        result = project.run()

    declared = result.of("test_declared")
    assert (declared["outcome"], declared["isNotional"]) == ("pass", False)
    assert 0 < declared["judgeNotionalUsd"] == declared["judgeCostUsd"]
    assert "cannot bring a login" in result.of("test_brought_along")["error"]["message"]
    assert result.record["secretVariables"] == ["PLAN"]
