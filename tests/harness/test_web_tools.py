"""Real agents and the web, of which these tests' own servers are all that can be reached."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from pytest_reeval import antigravity, claude_code, codex, docker, gemini, grok_build
from pytest_reeval.egress import model_endpoint
from pytest_reeval.harness.activity import tool_calls
from pytest_reeval.models.routing import PROVIDERS
from pytest_reeval.testing import ScriptedModel

from ..egress.conftest import internet, stack  # noqa: F401

PAGE = "https://docs.example.com/tides"
ALLOW = {"allow": ["docs.example.com"]}


@pytest.fixture
def web(internet, monkeypatch):  # noqa: F811
    monkeypatch.setenv("CURL_CA_BUNDLE", str(internet.bundle))
    return internet


@pytest.fixture
def start(docker_engine, start_agent, web, monkeypatch):
    """The model stands in for the provider itself, so that the harness has no `base_url`."""
    with ExitStack() as serving:

        def start(harness, model, **parts):
            url = serving.enter_context(model).url
            web.adopt(int(url.rpartition(":")[2]))
            own = replace(PROVIDERS[harness.provider], base_url=url)
            monkeypatch.setitem(PROVIDERS, harness.provider, own)
            return start_agent(harness, docker(), **parts)

        yield start


def native(name, **input):
    return {"tool": {"name": name, "input": input}}


@pytest.mark.parametrize(
    ("kind", "name", "tool"),
    [
        (claude_code, "claude-sonnet-5-6", "WebSearch"),
        (codex, "gpt-6.2-sol", "web__run"),
        (codex, "gpt-5.5", '"type": "web_search"'),
        (gemini, "gemini-3.8-flash", '"name": "google_web_search"'),
        (antigravity, "gemini-3.8-flash", '"name": "search_web"'),
        (grok_build, "grok-4.6", '_search"}'),
    ],
)
async def test_an_agent_has_its_search_only_if_egress_is_open(start, monkeypatch, kind, name, tool):
    # This tests the agent's own switch, so the egress proxy must leave the tools in.
    monkeypatch.setattr(model_endpoint, "without_web_tools", lambda request, path: request)
    offered = {}
    for policy in ("proxy", "deny-all"):
        agent = await start(kind(name), model := ScriptedModel(), egress=policy)
        await agent.send("go")
        offered[policy] = any(tool in json.dumps(request.body) for request in model.requests)

    assert offered == {"proxy": True, "deny-all": False}


async def test_claude_code_fetches_from_an_allowed_host_with_its_small_model(start, web):
    ready = await web.serve(at=PAGE)
    model = ScriptedModel([[native("WebFetch", url=PAGE, prompt="When is high tide?")]])
    agent = await start(claude_code("claude-opus-5-6"), model, egress=ALLOW)

    await agent.send("go")

    assert [call.ok for call in agent.calls("web_fetch")] == [True]
    assert ([seen.target for seen in ready.seen], agent.ready.proxy.blocked) == (["/tides"], set())
    assert [each.model for each in model.requests if not each.tools] == ["claude-haiku-5-5"]


@pytest.mark.parametrize("egress", ["proxy", ALLOW], ids=["at Google", "by itself"])
async def test_gemini_fetches_a_page(start, web, egress):
    ready = await web.serve(at=PAGE)
    steps = [native("web_fetch", prompt=f"Read {PAGE}"), {"exec": "echo ${NODE_OPTIONS}x"}]
    model, env = ScriptedModel([steps]), {"NODE_OPTIONS": "--no-warnings"}
    agent = await start(gemini("gemini-3.8-flash"), model, egress=egress, env=env)

    await agent.send("go")

    assert [call.ok for call in agent.calls("web_fetch")] == [True]
    at_google = any("urlContext" in json.dumps(request.body) for request in model.requests)
    assert (at_google, len(ready.seen)) == ((True, 0) if egress == "proxy" else (False, 1))
    options = agent.calls("shell")[0].output
    assert " --no-warningsx\n" in options
    assert "gemini" not in options


async def test_each_of_codexs_searches_and_pages_is_in_the_transcript_and_paid_for(start):
    def browse(queries=(), pages=()):
        commands = {"search_query": [{"q": query} for query in queries]}
        commands["open"] = [{"ref_id": f"https://{page}.test/"} for page in pages]
        return native("web__run", **{key: value for key, value in commands.items() if value})

    wait = """until grep -rqs '_message":"Seen' ~/.codex/sessions; do sleep 0.1; done"""
    steps = [browse(["tides", "moon"], "a"), {"exec": "true"}, browse(pages="bc")]
    steps += [native("spawn_agent", message="look up", task_name="look"), {"exec": wait}]
    model = ScriptedModel([steps], when={"look up": [browse(["stars"]), {"reply": "Seen."}]})
    agent = await start(codex("gpt-6.2-sol"), model, egress="proxy")

    reply = await agent.send("go")

    *calls, subagent, its_own, _ = tool_calls(agent.transcript.events)
    assert [(call.tool, *call.input.values(), call.ok) for call in calls] == [
        ("web_search", "tides", True),
        ("web_search", "moon", True),
        ("web_fetch", "https://a.test/", True),
        ("shell", "true", True),
        ("web_fetch", "https://b.test/", True),
        ("web_fetch", "https://c.test/", True),
    ]
    assert (its_own.input, its_own.parent) == ({"query": "stars"}, subagent.id)
    searches = [call for call in agent.meter.calls if not call.offers_tools]
    assert [call.cost_usd for call in searches] == [pytest.approx(0.01)] * 3
    assert reply.cost_usd > 0.03


@pytest.mark.parametrize(
    ("check", "code"),
    [("assert not turn.searched()", 2), ("assert turn.text and not turn.searched()", 3)],
    ids=["by the plan", "in the attempt"],
)
def test_a_check_of_a_search_that_is_off_is_refused(project, docker_engine, check, code):
    project.evals(f'async def test_e(c):\n    turn = await c.send("go")\n    {check}')
    with ScriptedModel() as model:
        harness = {"kind": "claude-code", "model": "claude-sonnet-5-6", "base_url": model.url}
        config = {"harness": harness, "sandbox": {"kind": "docker"}, "egress": "deny-all"}
        project.config(json.dumps(config))
        result = project.run()

    assert result.code == code
    assert 'has no web_search under egress "deny-all"' in " ".join(result.out.split())
