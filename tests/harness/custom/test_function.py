import asyncio
import contextlib
import json
import shutil
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from pytest_reeval import function_harness, mcp, skill
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.harness.custom.agent_tools import ToolResult
from pytest_reeval.testing import ScriptedModel
from pytest_reeval.testing.harness_conformance import HarnessConformance
from pytest_reeval.testing.mcp_servers import ECHO_SERVER

EXAMPLE = Path(__file__).parents[3] / "examples" / "python_agent"


class TestPydanticAi(HarnessConformance):
    @pytest.fixture
    def make_harness(self, docker_engine, monkeypatch):
        monkeypatch.syspath_prepend(EXAMPLE)
        return lambda url: function_harness("agent:take_turn", model="openai/gpt-5.5", base_url=url)


def test_the_example_passes_with_no_key(project, docker_engine):
    (project.root / "reeval.yaml").unlink()
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))

    result = project.run()

    assert (result.code, result.attempt["outcome"]) == (0, "pass")
    assert result.attempt["costUsd"] > 0


async def test_a_sync_function_has_tools_that_wait_and_state_of_its_own(start_agent):
    def agent(prompt, tools):
        tools.state["said"] = tools.state.get("said", "") + prompt
        tools.write(f"{tools.workspace}/notes/a b.txt", tools.state["said"])
        return tools.exec("cat notes/*").output + tools.read("notes/a b.txt").output

    one, other = [await start_agent(function_harness(agent)) for _ in range(2)]

    assert (await one.send("é")).text == "éé"
    assert (await other.send("x")).text == "xx"
    assert (await one.send("b")).text == "ébéb"
    assert [call.input for call in one.calls("write")] == [
        {"path": "notes/a b.txt", "content": "éb"}
    ]
    assert [call.ok for call in one.calls("shell") + one.calls("read")] == [True, True]


async def test_a_client_made_in_one_turn_serves_the_next_and_all_ends_with_the_site(start_agent):
    seen = {}

    class Agent:
        async def __call__(self, prompt, tools):
            model = tools.model
            if "client" not in tools.state:
                tools.state["client"] = openai.AsyncOpenAI(
                    base_url=model.base_url, api_key=model.api_key, max_retries=0
                )
            seen.update(thread=threading.current_thread(), port=urlsplit(model.base_url).port)
            messages = [{"role": "user", "content": prompt}]
            completions = tools.state["client"].chat.completions
            return (await completions.create(model=model.name, messages=messages)).model

    with ScriptedModel() as model:
        harness = function_harness(Agent(), model="openai/gpt-5.5", base_url=model.url)
        agent = await start_agent(harness)
        replies = [await agent.send("one"), await agent.send("two")]
    await agent.ready.close()

    assert [(reply.text, reply.usage) for reply in replies] == [("gpt-5.5", model.usage)] * 2
    await asyncio.to_thread(seen["thread"].join, 30)
    assert not seen["thread"].is_alive()
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", seen["port"])


async def test_an_async_function_that_blocks_holds_up_nobody_else(start_agent):
    both = threading.Barrier(2, timeout=30)

    async def agent(prompt, tools):
        both.wait()
        return prompt

    agents = [await start_agent(function_harness(agent)) for _ in range(2)]

    replies = await asyncio.gather(*(each.send("met") for each in agents))

    assert [reply.text for reply in replies] == ["met", "met"]


async def test_a_sync_function_that_was_cut_off_can_do_nothing_more(start_agent):
    started, released, ended = threading.Event(), threading.Event(), threading.Event()

    def agent(prompt, tools):
        started.set()
        released.wait(30)
        try:
            while True:
                with contextlib.suppress(Exception):
                    tools.write("late.txt", "")
        finally:
            ended.set()

    conversation = await start_agent(function_harness(agent))
    sending = asyncio.create_task(conversation.send("go"))
    await asyncio.to_thread(started.wait, 30)
    sending.cancel()
    await asyncio.wait([sending])
    released.set()

    assert await asyncio.to_thread(ended.wait, 30)
    assert await conversation.ready.sandbox.read("late.txt") is None
    with pytest.raises(ReevalError, match="its last one was cut off"):
        await conversation.send("again")


async def test_an_async_function_is_cancelled_with_its_turn(start_agent):
    started, ended = threading.Event(), threading.Event()

    async def agent(prompt, tools):
        started.set()
        try:
            await asyncio.sleep(600)
        finally:
            ended.set()

    sending = asyncio.create_task((await start_agent(function_harness(agent))).send("go"))
    await asyncio.to_thread(started.wait, 30)
    sending.cancel()

    assert await asyncio.to_thread(ended.wait, 30)


async def gives_up(prompt, tools):
    raise ReevalError(Code.MISUSE, "no")


@pytest.mark.parametrize(
    ("fn", "told"),
    [
        (lambda prompt, tools: 1 / 0, r"raised ZeroDivisionError at .*test_function.py:\d+: div"),
        (lambda prompt, tools: sys.exit(4), "raised SystemExit"),
        (lambda prompt, tools: next(iter(())), "raised StopIteration"),
        (gives_up, "raised ReevalError"),
        (lambda prompt, tools: None, r"must return its reply as a str \(got NoneType\)"),
        (lambda prompt, tools: tools.model, "has no model. Give function_harness model="),
    ],
)
async def test_whatever_it_raises_is_an_infra_error(start_agent, fn, told):
    agent = await start_agent(function_harness(fn))

    with pytest.raises(ReevalError, match=told) as raised:
        await agent.send("go")
    assert raised.value.code is Code.HARNESS_FAILED


async def test_it_cannot_gloss_over_a_dead_sandbox(start_agent):
    async def agent(prompt, tools):
        with contextlib.suppress(Exception):
            await tools.exec("true")
        return "All good."

    conversation = await start_agent(function_harness(agent))
    await conversation.ready.sandbox.close()

    with pytest.raises(ReevalError) as raised:
        await conversation.send("go")
    assert raised.value.code is Code.SANDBOX_FAILED


async def test_a_models_mistakes_are_results(start_agent):
    def agent(prompt, tools):
        results = [
            tools.exec("echo oops; exit 3"),
            tools.exec("a\0b"),
            tools.read("missing"),
            tools.read(""),
            tools.write("src", "a folder is there"),
            tools.skill("missing"),
            tools.call_mcp("missing", "echo", {}),
        ]
        assert results[0] == ToolResult("oops\n[exit code 3]", ok=False)
        return json.dumps([bool(result.ok or not result.output) for result in results])

    conversation = await start_agent(function_harness(agent), files={"src/a.txt": "kept"})

    assert json.loads((await conversation.send("go")).text) == [False] * 7
    assert await conversation.ready.sandbox.read("src/a.txt") == b"kept"


async def test_it_is_shown_rules_skills_and_servers_that_keep_running(start_agent, tmp_path):
    manifest = (
        "---\r\nname: odd\r\ndescription: >-\r\n  On two\r\n  lines.\r\nlicense: MIT\r\n---\r\n"
    )
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd" / "SKILL.md").write_bytes(manifest.encode())

    def agent(prompt, tools):
        (tool,) = tools.mcp_tools()
        assert (tool.server, tool.name, tool.description) == ("demo", "echo", "Echoes.")
        assert tools.call_mcp("demo", "echo", {"text": "hi"}) == ToolResult("echo: hi")
        assert not tools.call_mcp("demo", "echo", {}).ok
        return json.dumps([tools.rules.strip(), tools.skills, tools.read("starts").output])

    counted = f"open('starts', 'a').write('x')\n{ECHO_SERVER}"
    conversation = await start_agent(
        function_harness(agent),
        rules="Be brief.",
        skills=[skill.local(tmp_path / "odd")],
        mcp={"demo": mcp.stdio("python3", args=["-c", counted])},
    )

    shown = json.loads((await conversation.send("go")).text)

    assert shown == ["Be brief.", {"odd": "On two lines."}, "x"]


async def test_a_server_that_does_not_start_is_an_infra_error(start_agent):
    harness = function_harness(lambda prompt, tools: str(tools.mcp_tools()))
    agent = await start_agent(harness, mcp={"demo": mcp.stdio("false")})

    with pytest.raises(ReevalError, match='MCP server "demo" did not list its tools') as raised:
        await agent.send("go")
    assert raised.value.code is Code.MCP_FAILED
