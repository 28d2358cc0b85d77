import json
import re

import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client

from pytest_reeval import Environment, ReevalError, mcp
from pytest_reeval.harness.mcp_client import call_mcp

OPEN = {"type": "object"}
SHOP = mcp.mock(
    [
        {"name": "hours", "description": "Opening hours", "returns": "9 à 17"},
        {"name": "status", "returns": ["queued", "done"]},
        {
            "name": "order",
            "input_schema": OPEN,
            "returns": [
                {"when": {"id": 1}, "value": "number"},
                {"when": {"id": "1"}, "value": {"as": "text"}},
                {"when": {"to": {"city": "Oslo"}, "items": ["a"]}, "value": "nested"},
            ],
        },
    ]
)


@pytest.fixture
async def call(open_sandbox, backend):
    """Each call starts the server anew, as an agent's next turn does."""
    ready = await open_sandbox(mcp={"shop": SHOP}, sandbox=backend, env={"PYTHONHOME": "/nowhere"})

    async def call(tool, **arguments):
        text, ok = await call_mcp(ready, ready.installed.servers["shop"], tool, arguments)
        assert ok
        return text

    return call


async def test_answers(call):
    assert await call("hours", unasked=1) == "9 à 17"
    assert [await call("status") for _ in range(3)] == ["queued", "done", "done"]
    assert await call("order", id=1.0, more=2) == "number"
    assert await call("order", id="1") == '{"as": "text"}'
    assert await call("order", to={"city": "Oslo", "zip": 1}, items=["a"]) == "nested"
    for unmatched in ({"id": True}, {"items": ["a", "b"], "to": {"city": "Oslo"}}, {}):
        told = f"no response is scripted for order with arguments {json.dumps(unmatched)}"
        assert await call("order", **unmatched) == told
    assert "no response is scripted for nothing" in await call("nothing")


async def test_the_official_client_can_use_it(open_sandbox, ls):
    ready = await open_sandbox(mcp={"shop": SHOP})
    server = ready.installed.servers["shop"]
    parameters = StdioServerParameters(command=server.command, args=list(server.args))

    async with stdio_client(parameters) as pipes, ClientSession(*pipes) as client:
        await client.initialize()
        listed = (await client.list_tools()).tools
        result = await client.call_tool("hours", {})

    assert (listed[0].name, listed[0].description) == ("hours", "Opening hours")
    assert listed[2].input_schema == OPEN
    assert (result.content[0].text, result.is_error) == ("9 à 17", False)
    assert await ls(ready) == []


async def test_it_outlives_bad_requests(open_sandbox):
    ready = await open_sandbox(mcp={"shop": SHOP})
    server = ready.installed.servers["shop"]
    lines = [b"\xff", b"7", b'{"id": 1, "method": "x"}', b"", b'{"id": 2, "method": "ping"}']

    done = await ready.sandbox.exec([server.command, *server.args], stdin=b"\n".join(lines))

    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [a.get("error", {}).get("code") for a in answers] == [-32700, -32700, -32601, None]


def test_it_can_be_written_as_data():
    data = {"kind": "mock", "tools": [{"name": "a", "inputSchema": OPEN}]}

    written = mcp.mock(tools=[{"name": "a", "input_schema": OPEN}])
    assert Environment("e", mcp={"m": data}).mcp == {"m": written}


def test_a_harness_without_stdio_is_refused(recipe):
    with pytest.raises(ReevalError, match='cannot connect to the MCP server "shop" over stdio'):
        recipe(mcp={"shop": SHOP}, layout={"transports": frozenset()}).check()


@pytest.mark.parametrize(
    ("tool", "told"),
    [
        ({"name": "a b"}, "tools[0].name in"),
        ({"returns": 1.10}, "Put quotes around it"),
        ({"returns": []}, "from 1 to 1,000 answers"),
        ({"returns": {"when": {}, "value": ""}}, "Put it in a list"),
        ({"returns": ["a", {"value": "b"}]}, "is not like the first"),
        ({"returns": [{"value": "a"}, {"value": "b"}]}, "can never be reached, as returns[0]"),
        ({"returns": [{"when": {"x": object()}, "value": ""}]}, "only JSON values"),
        ({"input_schema": {"type": "array"}}, 'must have "type: object"'),
    ],
)
def test_mistakes(tool, told):
    with pytest.raises(ReevalError, match=re.escape(told)):
        mcp.mock([{"name": "a"} | tool])
