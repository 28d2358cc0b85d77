import asyncio
import json

import pytest

from pytest_reeval import acp, mcp
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.harness import transcript
from pytest_reeval.harness.base import Reply
from pytest_reeval.harness.transcript import Other, Retry
from pytest_reeval.testing.harness_conformance import HarnessConformance

from ...damage import damaged_json, rounds

# In this mode it asks before every tool call.
GOOSE = (
    'GOOSE_PROVIDER=openai GOOSE_MODEL="$REEVAL_MODEL" GOOSE_MODE=approve GOOSE_DISABLE_KEYRING=1 '
    "goose acp --with-builtin developer"
)

PUPPET = """
import json, os, sys, time

def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

def update(kind, **fields):
    send(method="session/update", params={"update": {"sessionUpdate": kind, **fields}})

def say(text):
    update("agent_message_chunk", content={"type": "text", "text": text})

def ask(method, **params):
    send(id="mine", method=method, params={"sessionId": "s", **params})
    return json.loads(input())

for request in map(json.loads, sys.stdin):
    answer = {"result": {"stopReason": "end_turn"}}
    if request["method"] == "initialize":
        exec(sys.argv[1])
        info = {"name": "puppet", "version": "1.2"}
        answer = {"result": {"protocolVersion": 1, "agentInfo": info,
                             "agentCapabilities": {"mcpCapabilities": {"http": True}}}}
    elif request["method"] == "session/new":
        session, answer = request["params"], {"result": {"sessionId": "s"}}
        exec(sys.argv[2])
    else:
        exec(request["params"]["prompt"][0]["text"])
    send(id=request["id"], **answer)
"""
"""An agent that runs its prompt as Python, for what no real one does on demand."""


def puppet(starting="", opening="", **options):
    return acp(["python3", "-c", PUPPET, starting, opening], **options)


class TestGoose(HarnessConformance):
    @pytest.fixture
    def backend(self, with_goose):
        return with_goose

    @pytest.fixture
    def make_harness(self):
        return lambda url: acp(GOOSE, model="local/coder", base_url=url, mcp=["stdio", "http"])


async def test_what_is_not_known_is_kept_and_splits_no_reply(start_agent):
    agent = await start_agent(puppet())

    reply = await agent.send(
        "say('Hel'); update('weather', sky='grey'); print('log'); send(method='_x'); say('lo')"
    )

    assert (reply.text, agent.session.version) == ("Hello", "1.2")
    assert [event.data for event in agent.transcript.events if isinstance(event, Other)] == [
        {"sessionUpdate": "weather", "sky": "grey"},
        "log",
        {"jsonrpc": "2.0", "method": "_x"},
    ]


async def test_permission_is_granted_once_and_files_are_not_offered(start_agent):
    agent = await start_agent(puppet())
    kinds = ("reject_once", "allow_always", "allow_once")
    options = [{"optionId": f"id-{kind}", "name": kind, "kind": kind} for kind in kinds]
    call = {"toolCallId": "1", "kind": "execute", "title": "ls"}

    reply = await agent.send(
        f"say(json.dumps([ask('session/request_permission', toolCall={call}, options={options}),"
        "ask('fs/read_text_file', path='a.txt')]))"
    )

    granted, refused = json.loads(reply.text)
    assert granted["result"] == {"outcome": {"outcome": "selected", "optionId": "id-allow_once"}}
    assert refused["error"]["code"] == -32601
    assert [call.input for call in agent.calls("shell")] == [{"command": "ls"}]


async def test_remote_servers_are_passed_or_refused_by_its_capabilities(start_agent):
    url = "http://localhost:8123/mcp"
    http = await start_agent(puppet(), mcp={"docs": mcp.http(url, headers={"X-Team": "blue"})})
    sse = await start_agent(puppet(), mcp={"docs": mcp.sse(url)})

    assert json.loads((await http.send("say(json.dumps(session['mcpServers']))")).text) == [
        {
            "type": "http",
            "name": "docs",
            "url": url,
            "headers": [{"name": "X-Team", "value": "blue"}],
        }
    ]
    with pytest.raises(ReevalError, match='MCP server "docs" over sse'):
        await sse.send("pass")


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ({"result": {"stopReason": "refusal"}}, "stopped: refusal"),
        ({"error": {"code": -32603, "message": "Lost", "data": "badly"}}, 'Lost "badly"'),
    ],
)
async def test_a_turn_that_it_calls_failed_can_be_followed(start_agent, answer, error):
    agent = await start_agent(puppet())

    assert (await agent.send(f"kept = 'still here'; answer = {answer}")).error == error
    assert (await agent.send("say(kept)")).text == "still here"


@pytest.mark.parametrize(
    ("harness", "prompt", "told"),
    [
        (acp("no-such-agent"), "", "exited with code 127 .*\n.*no-such-agent"),
        (puppet(), "sys.exit('crashed')", "exited with code 1 .*\ncrashed"),
        (puppet(), "answer = {'result': {}}", "sent a PromptResponse that the protocol does not"),
        (
            puppet(opening="answer = {'error': {'code': -32000, 'message': 'Log in'}}"),
            "",
            "refused to open a session: Log in",
        ),
        (puppet("time.sleep(600)", start_timeout="50ms"), "", r"within 50ms \(tried twice\)"),
    ],
)
async def test_an_agent_that_breaks_is_an_infra_error(start_agent, harness, prompt, told):
    agent = await start_agent(harness)

    with pytest.raises(ReevalError, match=told) as raised:
        await agent.send(prompt)
    assert raised.value.code is Code.HARNESS_FAILED
    assert not await agent.ready.sandbox.has_orphans()


async def test_a_start_that_hangs_is_tried_again(start_agent):
    hang_once = "os.path.exists('tried') or (open('tried', 'w'), time.sleep(600))"
    agent = await start_agent(puppet(hang_once, start_timeout="3s"))

    assert (await agent.send("say('up')")).text == "up"
    assert Retry("acp did not start within 3s") in agent.transcript.events


async def test_a_turn_past_the_transcripts_limit_is_refused(start_agent, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_EVENTS", 50)
    agent = await start_agent(puppet())

    with pytest.raises(ReevalError) as raised:
        await agent.send("while True: print('noise')")
    assert raised.value.code is Code.LIMIT_EXCEEDED


async def test_no_turn_follows_one_that_was_cut_off(start_agent):
    agent = await start_agent(puppet())
    await agent.send("pass")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(agent.send("time.sleep(600)"), 0.1)

    with pytest.raises(ReevalError, match="its last one was cut off"):
        await agent.send("pass")


async def test_answers_of_any_shape_end_the_turn_or_are_an_infra_error(start_agent):
    agent = await start_agent(puppet())
    option = {"optionId": "a", "name": "a", "kind": "allow_once"}
    request = {"sessionId": "s", "toolCall": {"toolCallId": "1"}, "options": [option]}
    samples = [
        {"id": 2, "result": {"stopReason": "refusal"}},
        {"id": 2, "error": {"code": -32603, "message": "Lost", "data": "badly"}},
        {"id": "mine", "method": "session/request_permission", "params": request},
    ]
    for chance in rounds(25):
        line = json.dumps(damaged_json(chance.choice(samples), chance))
        agent.session = await agent.harness.start(agent.ready, n=1, trace=lambda *_, **__: None)
        sending = agent.send(f"print({line!r}, flush=True); sys.exit(1)")
        [ending] = await asyncio.gather(asyncio.wait_for(sending, 60), return_exceptions=True)
        if isinstance(ending, ReevalError):
            assert ending.code is Code.HARNESS_FAILED, line
        else:
            assert isinstance(ending, Reply), (line, ending)
            assert ending.status == "error", line
