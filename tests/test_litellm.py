"""Real agents and a judge, behind a real LiteLLM proxy that demands a key and a header."""

import os
import subprocess
from contextlib import suppress

import httpx
import pytest
import yaml

from pytest_reeval.models.prices import cost
from pytest_reeval.spec.models import Route
from pytest_reeval.testing import ScriptedModel

from .support import free_port, wait_until

LITELLM = os.environ.get("REEVAL_TEST_LITELLM")

KEY, BADGE, TEAM = "sk-gateway-4f1c9a7e20b3", "badge-8d02c6e1f75a", "cost-centre-5521"

ALIASES = {
    "corp-claude": "anthropic/claude-sonnet-4-5",
    "team/gpt": "openai/gpt-5.5",
    "bedrock/small": "openai/gpt-5-mini",
}

AUTH = f"""
from fastapi import HTTPException, Request
from litellm.proxy._types import UserAPIKeyAuth

async def check(request: Request, api_key: str) -> UserAPIKeyAuth:
    sent = [request.headers.get(name) for name in ("x-badge", "x-team")]
    sent += api_key, request.query_params.get("api-version")
    if sent != [{BADGE!r}, {TEAM!r}, {KEY!r}, "2024-10-21"]:
        raise HTTPException(401, f"not admitted: {{sent}}")
    return UserAPIKeyAuth(api_key=api_key)
"""

# LiteLLM downloads each of these at its start, unless it is told to use its own copy.
OFFLINE = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)

EVAL = """
@pytest.mark.reeval(questions=[{"question": "What did it do?"}])
async def test_two_turns(c: Attempt):
    await c.send("Greet me.")
    turn = await c.send("Show what you can see.")
    assert turn.text == "That is all."
    assert (await c.exec("cat greet.txt")).stdout.strip() == "Ahoy"
    assert "PATH=" in (await c.exec("cat seen.txt")).stdout
    assert await c.judge("Did it greet?")

    parts = "gateway-4f1c", "badge-8d02", "centre-5521"
    search = " ".join(f"-e {part}" for part in parts)
    assert not (await c.exec(f"grep -rl {search} . ~")).stdout, "the sandbox has no secret"
"""

SUBAGENT = {"description": "Look", "prompt": "look around", "subagent_type": "pinned"}
SCRIPT = [
    [{"exec": "echo Ahoy > greet.txt"}, {"reply": "Done."}],
    [{"exec": "env > seen.txt"}, {"reply": "That is all."}],
]


@pytest.fixture(scope="module")
def model():
    delegate = [{"tool": {"tool": "Agent", "input": SUBAGENT}}, {"reply": "Delegated."}]
    when = {"Delegate.": delegate, "look around": [{"reply": "I have looked."}]}
    with ScriptedModel(SCRIPT, when=when, key="upstream") as model:
        yield model


@pytest.fixture(scope="module")
def litellm(require, model, tmp_path_factory):
    """The address of the proxy."""
    require(LITELLM, "REEVAL_TEST_LITELLM names no litellm program: see .ci/run")
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    models = [
        {
            "model_name": alias,
            "litellm_params": {
                "model": name,
                "api_key": "upstream",
                "api_base": model.url + ("/v1" if name.startswith("openai/") else ""),
            },
        }
        for alias, name in ALIASES.items()
    ]
    config = {"model_list": models, "general_settings": {"custom_auth": "admission.check"}}
    (folder / "config.yaml").write_text(yaml.dump(config))
    (folder / "admission.py").write_text(AUTH)
    command = [LITELLM, "--config", folder / "config.yaml"]
    command += f"--host 127.0.0.1 --port {port} --telemetry False".split()
    env = {"HOME": str(folder), "LITELLM_MASTER_KEY": "sk-master-7b3e91d0c5a2f846"}
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE}
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/liveliness", trust_env=False).is_success

    with subprocess.Popen(command, cwd=folder, env=env) as server:
        try:
            wait_until(is_ready)
            yield url
        finally:
            server.kill()


@pytest.fixture
def run_behind(project, litellm, model):
    """`run_behind(harness)` runs the project's evals with the proxy as its only gateway."""

    def run(harness, badge=BADGE, more="egress: deny-all"):
        model.requests.clear()
        project.write(".env.local", f"CORP_LLM={KEY}\nBADGE={badge}\n")
        project.config(f"""
            gateway:
              kind: company
              base_url: {litellm}/v1?api-version=2024-10-21
              key: CORP_LLM
              headers: {{X-Badge: {{kind: secret, name: BADGE}}, X-Team: {TEAM}}}
            harness: {harness}
            judge: {{model: bedrock/small}}
            budget: {{usd: 5}}
            {more}
        """)
        result = project.run("-vv")
        written = [path for path in (project.root / ".reeval").rglob("*") if path.is_file()]
        for text in (result.out.encode(), *(path.read_bytes() for path in written)):
            assert not any(value.encode() in text for value in (KEY, badge, TEAM))
        return result

    return run


def price_of(name, requests):
    route = Route(api="openai", provider=name.partition("/")[0], model=name, base_url="")
    return requests * cost(route, ScriptedModel.usage, {})


@pytest.mark.parametrize(("kind", "alias"), [("claude-code", "corp-claude"), ("codex", "team/gpt")])
def test_an_agent_takes_two_turns(project, docker_engine, run_behind, model, kind, alias):
    project.evals(EVAL)

    result = run_behind(f"{{kind: {kind}, model: {alias}}}")

    assert (result.code, result.outcomes) == (0, {"passed": 1})
    real, attempt = ALIASES[alias], result.attempt
    name = real.partition("/")[2]
    assert (attempt["models"], attempt["otherModels"]) == ([name], [])
    # The first request is the short one that finds out what the alias stands for.
    asked = sum(request.model == name for request in model.requests)
    assert attempt["costUsd"] == pytest.approx(price_of(real, asked - 1))
    small = price_of(ALIASES["bedrock/small"], len(model.requests) - asked)
    assert result.record["summary"]["costUsd"] == pytest.approx(price_of(real, asked) + small)
    assert result.record["evals"][0]["answers"]


def test_a_subagent_whose_model_the_proxy_lacks_gets_the_alias(
    project, docker_engine, run_behind, model
):
    project.evals("""
        AGENT = "---\\nname: pinned\\ndescription: Looks.\\nmodel: claude-opus-4-5\\n---\\nLook."

        @pytest.mark.reeval(environment=Environment("e", files={".claude/agents/pin.md": AGENT}))
        async def test_delegates(c: Attempt):
            assert (await c.send("Delegate.")).text == "Delegated."
    """)

    result = run_behind("{kind: claude-code, model: corp-claude}")

    assert (result.code, result.outcomes) == (0, {"passed": 1})
    assert any("I have looked." in request.text for request in model.requests)
    assert result.attempt["otherModels"] == []


def test_a_wrong_header_stops_the_run_and_its_echo_is_hidden(project, run_behind, model):
    project.evals(EVAL)

    result = run_behind(
        "{kind: fake}", badge="badge-that-has-expired", more="sandbox: {kind: fake}"
    )

    assert result.code == 3
    said = " ".join(result.out.split())
    assert "rejected CORP_LLM" in said
    assert "Check the headers too (X-Badge, X-Team)" in said
    assert "not admitted: ['[REDACTED]', '[REDACTED]', '[REDACTED]', '2024-10-21']" in said
    assert not model.requests
