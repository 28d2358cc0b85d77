"""The real Cursor SDK in Docker, as far as it goes without Cursor's servers."""

import json
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from pytest_reeval import cursor, docker, mcp
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage
from pytest_reeval.harness.agents.cursor import CursorReader
from pytest_reeval.harness.transcript import Message, Other, Reasoning, ToolCall, Transcript
from pytest_reeval.testing.conversation import REAL_KEY
from pytest_reeval.testing.mcp_servers import ECHO_SERVER

TOKEN = "token-that-only-the-host-may-know"
EFFORTS = {"id": "reasoning", "values": [{"value": "low"}, {"value": "high"}]}
CATALOGUE = {"items": [{"id": "composer-2.5", "displayName": "Composer", "parameters": [EFFORTS]}]}


class StandIn(BaseHTTPRequestHandler):
    """Logs the SDK in and lists a model. It takes the prompt, and then turns the run down."""

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        name = self.path.rpartition("/")[2]
        body = self.read_body()
        self.server.excluded |= set(self.headers.get_all("x-cursor-agent-exclude-tools", ()))
        self.server.seen.append((name, self.headers["Authorization"], body))
        match name:
            case "exchange_user_api_key" if self.server.key == REAL_KEY:
                self.reply(200, {"accessToken": TOKEN})
            case "exchange_user_api_key":
                self.reply(401, {"message": "Invalid User API Key"})
            case "models":
                self.reply(200, CATALOGUE)
            case "BidiAppend":
                self.server.prompts.release()
                self.reply(403, {})
            case "RunSSE":
                self.server.prompts.acquire(timeout=60)
                self.reply(403, {})
            case _:
                self.reply(404, {})

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def service(http_server):
    server = http_server(StandIn)
    server.seen, server.key, server.prompts = [], REAL_KEY, threading.Semaphore(0)
    server.excluded = set()
    return server


@pytest.fixture
def start(docker_engine, start_agent, service):
    def start(effort=None, **parts):
        url = f"http://127.0.0.1:{service.server_port}"
        return start_agent(cursor("composer-2.5", effort=effort, base_url=url), docker(), **parts)

    return start


async def test_it_sends_its_prompt_with_credentials_that_stay_on_the_host(start, service):
    demo = mcp.stdio(command="python3", args=("-c", f"open('/tmp/started', 'w')\n{ECHO_SERVER}"))
    agent = await start(effort="high", mcp={"demo": demo})

    with pytest.raises(ReevalError, match="403") as raised:
        await agent.send("- café")

    assert raised.value.code is Code.HARNESS_FAILED
    used = {name: credential.removeprefix("Bearer ") for name, credential, _ in service.seen}
    assert (used["exchange_user_api_key"], used["models"]) == (REAL_KEY, REAL_KEY)
    assert (used["RunSSE"], used["BidiAppend"]) == (TOKEN, TOKEN)
    assert "TrackEvents" not in used
    (excluded,) = service.excluded
    assert all(tool in excluded for tool in ("web_search", "web_fetch", "task"))
    request = next(body for name, _, body in service.seen if name == "BidiAppend")
    for text in ("- café", "composer-2.5", "reasoning", "high"):
        assert text.encode().hex().encode() in request
    sandbox = agent.ready.sandbox
    assert await sandbox.read("/tmp/started") == b""
    grep = ["grep", "-rlsF", "-e", REAL_KEY, "-e", TOKEN, "/tmp", sandbox.home, sandbox.workspace]
    assert (await sandbox.exec(grep)).stdout == b""
    assert agent.ready.proxy.blocked == set()


async def test_a_second_turn_takes_up_the_same_agent(start, service):
    agent = await start()
    with pytest.raises(ReevalError, match="403"):
        await agent.send("one")
    # No reply has come, so the session would start afresh.
    agent.session._id = first = json.loads(agent.transcript.raw[0])["agentId"]

    with pytest.raises(ReevalError, match="403"):
        await agent.send("two")

    request = next(body for name, _, body in reversed(service.seen) if name == "BidiAppend")
    assert all(text.encode().hex().encode() in request for text in ("two", first))


async def test_a_rejected_key_names_its_variable(start, service):
    service.key = "another-key"
    agent = await start()

    with pytest.raises(ReevalError, match=r"CURSOR_API_KEY.*Invalid User API Key") as raised:
        await agent.send("hello")
    assert raised.value.code is Code.KEY_REJECTED


async def test_an_effort_that_the_model_lacks_starts_no_run(start, service):
    agent = await start(effort="max")

    with pytest.raises(ReevalError, match='no effort "max" for the model composer'):
        await agent.send("hello")
    assert "RunSSE" not in [name for name, _, _ in service.seen]


def started(id, kind, args):
    call = {"type": kind, "args": args}
    return {"type": "tool-call-started", "callId": id, "modelCallId": "m", "toolCall": call}


def completed(id, kind, args, **result):
    result["status"] = "error" if "error" in result else "success"
    call = {"type": kind, "args": args, "result": result}
    return {"type": "tool-call-completed", "callId": id, "modelCallId": "m", "toolCall": call}


def within(id, update):
    return {"type": "tool-call-delta", "callId": id, "modelCallId": "m", "taskUpdate": update}


def exited(code, stdout="", stderr=""):
    return {"exitCode": code, "signal": "", "stdout": stdout, "stderr": stderr, "executionTime": 1}


TASK = {"description": "Count", "prompt": "count the words", "mode": "agent"}
ECHO = {"providerIdentifier": "review_docs", "toolName": "echo", "args": {"text": "hi"}}
USED = {"inputTokens": 150, "outputTokens": 20, "cacheReadTokens": 40, "cacheWriteTokens": 10}
UPDATES = [
    {"type": "step-started", "stepId": 1},
    {"type": "thinking-delta", "text": "Hm."},
    started("1", "shell", {"command": "make"}),
    started("2", "read", {"path": "/work/absent"}),
    completed("2", "read", {"path": "/work/absent"}, error={"message": "No such file"}),
    completed("1", "shell", {"command": "make"}, value=exited(3, stderr="oops")),
    completed(
        "3",
        "write",
        {"path": "/work/a.txt", "fileText": "a"},
        value={"path": "/work/a.txt", "linesCreated": 1, "fileSize": 1},
    ),
    completed("4", "edit", {"path": "/work/a.txt"}, value={"diffString": "+b"}),
    completed("5", "mcp", ECHO, value={"content": [{"text": {"text": "ho"}}], "isError": False}),
    started("6", "task", TASK),
    within("6", completed("7", "shell", {"command": "wc"}, value=exited(0, stdout="2"))),
    within("6", {"type": "text-delta", "text": "Two."}),
    {"type": "text-delta", "text": "All "},
    {"type": "text-delta", "text": "done."},
    {"type": "summary-started"},
    {"type": "model-call-completed", "modelCallId": "m", "usage": USED},
    {"type": "turn-ended", "usage": USED},
]


async def test_the_updates_of_these_tests_are_what_the_sdks_schema_allows(start):
    parse = """
        const sdk = "/opt/reeval/agents/cursor/lib/node_modules/@cursor/sdk";
        const { InteractionUpdateSchema } = require(sdk);
        const updates = JSON.parse(require("fs").readFileSync(0));
        console.log(JSON.stringify(updates.map((each) => InteractionUpdateSchema.parse(each))));
    """
    sandbox = (await start()).ready.sandbox

    parsed = await sandbox.exec(["node", "-e", parse], stdin=json.dumps(UPDATES).encode())

    assert parsed.exit_code == 0, parsed.stderr.decode()[-2000:]
    assert json.loads(parsed.stdout) == UPDATES


def test_updates_make_a_transcript():
    reader = CursorReader(Transcript(), "/work", ["review:docs"])
    start, end = {"type": "agent", "agentId": "agent-1"}, {"type": "result", "status": "finished"}

    for event in (start, *UPDATES, end):
        reader.read_line(json.dumps(event))

    events = reader.transcript.events
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [(call.tool, call.input, call.ok, call.parent) for call in calls] == [
        ("shell", {"command": "make"}, False, None),
        ("read", {"path": "absent"}, False, None),
        ("write", {"path": "a.txt", "content": "a"}, True, None),
        ("edit", {"path": "a.txt"}, True, None),
        ("mcp__review:docs__echo", {"text": "hi"}, True, None),
        ("agent", TASK, None, None),
        ("shell", {"command": "wc"}, True, "6"),
    ]
    assert [calls[n].output for n in (0, 1, 3, 4)] == ["oops", "No such file", "+b", "ho"]
    assert [event for event in events if event not in calls] == [
        Reasoning("Hm."),
        Message("Two.", parent="6"),
        Message("All done."),
        Other({"type": "summary-started"}),
    ]
    assert reader.usage == Usage(input=100, output=20, cache_read=40, cache_write=10)
    assert (reader.finished, reader.error, reader.session_id) == (True, None, "agent-1")
