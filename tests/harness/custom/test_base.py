import pytest

from pytest_reeval import acp, command_harness, function_harness, openrouter, skill
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.testing import ScriptedModel

HOUSE = {"name": "house", "description": "Greets.", "content": "Say ahoy."}


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: acp(" "), "command in acp.* must be a line for the shell, or a list"),
        (lambda: command_harness([]), "must be a line for the shell, or a list"),
        (lambda: acp("x", model="gpt-5"), 'must be "provider/model"'),
        (lambda: acp("x", base_url="http://localhost"), "has base_url but no model"),
        (lambda: acp("x", rules="/etc/rules"), "rules in .* is outside the sandbox's folders"),
        (lambda: function_harness(3), "fn in function_harness.* must be callable"),
        (lambda: function_harness("no_such_module:run"), "No module named 'no_such_module'"),
    ],
)
def test_mistakes_are_told_in_a_line(make, told):
    with pytest.raises(ReevalError, match=told):
        make()


@pytest.mark.parametrize(
    ("model", "url", "key", "ending"),
    [
        ("anthropic/claude-sonnet-4-5", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", ""),
        ("google/gemini-2.5-pro", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", ""),
        ("openai/gpt-5", "OPENAI_BASE_URL", "OPENAI_API_KEY", "/v1"),
        ("xai/grok-4", "OPENAI_BASE_URL", "OPENAI_API_KEY", "/v1"),
    ],
)
async def test_a_model_comes_in_its_sdks_variables(start_agent, model, url, key, ending):
    agent = await start_agent(command_harness(f"echo $REEVAL_MODEL ${url} ${key}", model=model))
    endpoint = agent.ready.endpoint(agent.ready.recipe.routes[0])

    reply = await agent.send("go")

    assert reply.text.split() == [model.partition("/")[2], endpoint.url + ending, endpoint.key]


def test_a_reseller_keeps_the_providers_own_api_where_it_has_it():
    def api_of(model):
        return acp("x", model=model).routes([openrouter()])[0].api

    assert api_of("anthropic/claude-sonnet-4-5") == "anthropic"
    assert api_of("google/gemini-2.5-pro") == "openai"


@pytest.mark.parametrize(
    ("places", "files"),
    [
        ({}, "AGENTS.md .agents/skills/house/SKILL.md"),
        ({"rules": "docs/R.md", "skills": "~/.me/skills"}, "docs/R.md ~/.me/skills/house/SKILL.md"),
    ],
)
async def test_rules_and_skills_go_where_the_agent_reads_them(start_agent, places, files):
    harness = command_harness(f"cat {files}", **places)
    agent = await start_agent(harness, rules="Be brief.", skills=[skill.inline(**HOUSE)])

    shown = (await agent.send("go")).text

    assert "Be brief." in shown
    assert "Say ahoy." in shown


@pytest.mark.parametrize("parts", [{"rules": "Be brief."}, {"skills": [skill.inline(**HOUSE)]}])
async def test_a_part_with_no_place_is_refused(start_agent, parts):
    with pytest.raises(ReevalError, match="command cannot load") as raised:
        await start_agent(command_harness("cat", rules=None, skills=None), **parts)
    assert raised.value.code is Code.UNSUPPORTED


@pytest.mark.parametrize(
    "harness",
    [
        "{kind: acp, command: cat}",
        "{kind: command, command: [cat]}",
        '{kind: function, fn: "operator:add"}',
    ],
)
def test_each_needs_isolation_even_with_no_model(project, harness):
    project.config(f"{{sandbox: {{kind: fake}}, harness: {harness}}}")
    project.evals("async def test_e(c):\n    assert await c.send('hi')")

    result = project.run()

    assert (result.code, "--reeval-allow-unsandboxed" in result.out) == (2, True)


ASKS_AND_DIES = """
import json, os, sys, urllib.request
for answer in [{"protocolVersion": 1}, {"sessionId": "s"}] if sys.argv[1] == "Acp" else []:
    print(json.dumps({"id": json.loads(input())["id"], "result": answer}), flush=True)
body = {"model": "m", "messages": [{"role": "user", "content": "go"}],
        "tools": [{"name": "run", "input_schema": {}}]}
url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", os.environ["ANTHROPIC_API_KEY"]
input()
request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": key})
urllib.request.urlopen(request).read()
sys.exit(143)
"""


@pytest.mark.parametrize("kind", [acp, command_harness])
@pytest.mark.parametrize(
    ("command", "is_its_own_doing"),
    [("cd app\nkill 7", True), ("cat skill.md", False), ("echo 'child.kill()' > a.js", False)],
)
async def test_a_death_is_the_agents_doing_only_after_it_asked_for_a_kill(
    start_agent, kind, command, is_its_own_doing
):
    argv = ["python3", "-c", ASKS_AND_DIES, kind.__name__]
    with ScriptedModel([[{"tool": {"tool": "run", "input": {"cmd": command}}}]]) as model:
        agent = await start_agent(kind(argv, model="anthropic/m", base_url=model.url))
        if is_its_own_doing:
            assert (await agent.send("go")).error == "the agent's own command killed it"
        else:
            with pytest.raises(ReevalError, match="exited with code 143"):
                await agent.send("go")
