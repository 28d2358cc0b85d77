"""The base of CLI agents, on a small program whose behaviour each test writes."""

import sys
from typing import ClassVar

import pytest

from pytest_reeval import claude_code, codex, openrouter
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage
from pytest_reeval.harness.cli import CliHarness, Command
from pytest_reeval.harness.reader import Canonical, Reader
from pytest_reeval.harness.transcript import Message, Other, Retry, Transcript
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS
from pytest_reeval.testing import ScriptedModel

PRELUDE = """
import json, os, subprocess, sys, time, urllib.request
def say(**event): print(json.dumps(event, ensure_ascii=False), flush=True)
def ask_model():
    body = json.dumps({"model": "m", "messages": []}).encode()
    headers = {"x-api-key": os.environ["KEY"]}
    url = os.environ["URL"] + "/v1/messages"
    urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""


class TinyReader(Reader):
    tools: ClassVar = {"view": Canonical("read", path="file"), "run": Canonical("shell")}
    mcp_prefix = "{server}_"
    usage_is_cumulative = True
    grace_seconds = 0.1

    def read(self, event):
        match event:
            case {"text": text}:
                self.transcript.add(Message(text.strip()))
            case {"call": name}:
                self.call("1", name, event["input"])
            case {"end": tokens}:
                self.finished, self.error = True, event.get("error")
                self.session_id = event.get("session")
                self.count(Usage(output=tokens))
            case _:
                self.keep(event)


class Tiny(CliHarness):
    kind: str = "tiny"
    version: str = "1.0.0"
    program: str
    python: str = sys.executable

    package = "tiny-cli"
    provider = "anthropic"
    apis = ("anthropic",)
    reader = TinyReader

    def layers(self):
        return ()

    def command(self, setting):
        argv = [self.python, "-X", "utf8", f"{setting.home}/tiny.py"]
        argv += [setting.session_id] if setting.resume else []
        env = {"URL": setting.url, "KEY": setting.key}
        return Command(argv, env, files={"~/tiny.py": PRELUDE + self.program})


@pytest.fixture
def start(start_agent):
    with ScriptedModel() as model:
        yield lambda program, **options: start_agent(
            Tiny("m", program=program, base_url=model.url, **options)
        )


async def test_a_large_prompt_and_a_long_line(start):
    agent = await start("say(text=sys.stdin.read() * 3); say(end=1)")
    prompt = "- " + "é\u2028" * 200_000 + "."

    assert (await agent.send(prompt)).text == prompt * 3


async def test_a_cli_that_prints_before_it_reads_or_never_reads(start):
    agent = await start("say(text='x' * 3_000_000); say(end=1)")

    assert len((await agent.send("p" * 3_000_000)).text) == 3_000_000


async def test_what_is_not_understood_is_kept(start):
    agent = await start(
        r"os.write(1, b'warning \xff\n\n[1]\n'); say(new=1); say(text=5); say(call='x'); say(end=1)"
    )

    assert (await agent.send("go")).status == "completed"
    kept = ["warning \ufffd", "[1]", {"new": 1}, {"text": 5}, {"call": "x"}]
    assert agent.transcript.events[1:-1] == list(map(Other, kept))
    assert agent.transcript.raw[-1] == '{"end": 1}'


async def test_later_turns_resume_and_count_only_their_own_usage(start):
    agent = await start(
        "say(text=repr(sys.argv[1:])); say(end=25 if sys.argv[1:] else 10, session='its-own')"
    )

    replies = [await agent.send("one"), await agent.send("two")]

    assert [(r.text, r.usage.output) for r in replies] == [("[]", 10), ("['its-own']", 15)]


@pytest.mark.parametrize(
    ("native", "input", "tool", "canonical_input"),
    [
        ("view", {"file": "/ws/./src/a", "n": 1}, "read", {"path": "src/a", "n": 1}),
        ("view", {"file": "/ws-2/a"}, "read", {"path": "/ws-2/a"}),
        ("view", {"file": 7}, "read", {"path": 7}),
        ("db_run", {"file": "/ws/a"}, "mcp__db__run", {"file": "/ws/a"}),
        ("db_x_run", {}, "mcp__db:x__run", {}),
        ("other", {}, "other", {}),
    ],
)
def test_tools_get_their_canonical_names(native, input, tool, canonical_input):
    reader = TinyReader(Transcript(), "/ws", ["db", "db:x"])

    reader.call("1", native, input)

    (call,) = reader.transcript.events
    assert (call.native, call.tool, call.input) == (native, tool, canonical_input)


async def test_a_lingering_cli_is_ended_and_its_server_is_not(start):
    agent = await start(
        "server = subprocess.Popen(['sleep', '600'])\n"
        "say(text=f'{os.getpid()} {server.pid}'); say(end=1)\n"
        "while True: say(heartbeat=1); time.sleep(0.02)"
    )

    pids = (await agent.send("go")).text.split()

    alive = [(await agent.ready.sandbox.exec(f"kill -0 {pid}")).exit_code == 0 for pid in pids]
    assert alive == [False, True]


async def test_a_start_that_hangs_is_tried_once_more(start):
    agent = await start(
        "if not os.path.exists('tried'): open('tried', 'w'); say(hello=1); time.sleep(600)\n"
        "say(text=repr(sys.argv[1:])); say(end=1)",
        start_timeout="3s",
    )

    assert (await agent.send("go")).text == "[]"
    assert Retry("tiny did not start within 3s") in agent.transcript.events
    assert not await agent.ready.sandbox.has_orphans()


async def test_a_start_that_hangs_twice(start):
    agent = await start("time.sleep(600)", start_timeout="100ms")

    with pytest.raises(ReevalError, match=r"tiny:m did not start within 100ms \(tried twice\)"):
        await agent.send("go")


@pytest.mark.parametrize("begin", ["ask_model()", "say(text='Thinking.')"])
async def test_once_it_has_begun_it_may_take_its_time(start, begin):
    agent = await start(f"{begin}; time.sleep(3.2); say(end=1)", start_timeout="3s")

    await agent.send("go")

    assert not any(isinstance(event, Retry) for event in agent.transcript.events)


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        ("say(text='Half')", {}, "exited with code 0 before its turn had ended.$"),
        ("say(call='run', input={'command': 'ls'}); sys.exit(1)", {}, "exited with code 1"),
        ("sys.exit('x' * 99999 + 'bad flag')", {}, "code 1 .* stderr ends:\nx{1992}bad flag$"),
        ("", {"python": "absent-program"}, 'needs "absent-program".* Install tiny-cli@1.0.0'),
        ("say(end=0, error='not logged in')", {}, "before its model had answered: not logged in"),
    ],
)
async def test_failures_of_the_cli_itself(start, program, options, message):
    agent = await start(program, **options)

    with pytest.raises(ReevalError, match=message) as raised:
        await agent.send("go")
    assert raised.value.code is Code.HARNESS_FAILED


async def test_an_error_after_the_model_has_answered_is_the_agents_own(start):
    agent = await start("ask_model(); say(end=1, error='stuck in a loop')")

    reply = await agent.send("go")

    assert (reply.status, reply.error) == ("error", "stuck in a loop")
    assert reply.usage == ScriptedModel.usage


def test_names():
    assert claude_code("claude-x").name == "claude-code:claude-x"
    assert claude_code("claude-x", effort="low").name == "claude-code:claude-x[effort=low]"
    assert claude_code("claude-x", id="mine").name == "mine"


def test_routes():
    (direct,) = claude_code("anthropic/claude-x").routes(DEFAULT_GATEWAYS)
    (resold,) = claude_code("claude-x").routes([openrouter()])

    assert (direct.model, direct.key_variable) == ("claude-x", "ANTHROPIC_API_KEY")
    assert (resold.model, resold.key_variable) == ("anthropic/claude-x", "OPENROUTER_API_KEY")


def test_the_version_can_be_overridden():
    (layer,) = claude_code("claude-x", version="2.2.0-beta.1").layers()

    assert "@anthropic-ai/claude-code@2.2.0-beta.1 " in layer.run[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "latest"}, "must be an exact version"),
        ({"version": "1.2.3; ls"}, "must be an exact version"),
        ({"version": "1.2.3\n"}, "must be an exact version"),
        ({"model": "--help"}, "must be a model's name"),
        ({"effort": "huge"}, 'must be "low", "medium"'),
        ({"base_url": "localhost:1"}, r"must be an http\(s\) URL"),
        ({"modle": "x"}, 'Did you mean "model"'),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ReevalError, match=message):
        claude_code(**{"model": "claude-x", **options})


async def test_an_agent_that_kills_its_own_cli_has_only_failed_its_turn(start):
    agent = await start(
        "ask_model(); say(call='run', input={'command': 'pkill python'}); os.kill(os.getpid(), 15)"
    )

    reply = await agent.send("go")

    assert (reply.status, reply.error) == ("error", "the agent's own command killed it")


KILL_ANCESTORS = """p=$$
while p=$(cut -d' ' -f4 /proc/$p/stat); [ $p -gt 1 ]; do all="$all $p"; done
kill $all"""


@pytest.mark.parametrize("kind", [codex, claude_code])
async def test_so_has_one_that_dies_before_it_reports_the_command(start_cli, kind):
    agent = await start_cli(kind, ScriptedModel([[{"exec": KILL_ANCESTORS}]]), "coder")

    assert (await agent.send("go")).error == "the agent's own command killed it"
