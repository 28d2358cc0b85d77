import asyncio

import pytest

from pytest_reeval import command_harness
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.harness.custom import command
from pytest_reeval.harness.transcript import Message
from pytest_reeval.testing.harness_conformance import HarnessConformance

GOOSE = """
export GOOSE_PROVIDER=openai GOOSE_MODEL="$REEVAL_MODEL" GOOSE_MODE=auto GOOSE_DISABLE_KEYRING=1
[ "$REEVAL_TURN" = 1 ] || set -- --resume
goose run -q --output-format json --with-builtin developer -n "$REEVAL_SESSION" -i - "$@" |
  python3 -c 'import json, sys; print(json.load(sys.stdin)["messages"][-1]["content"][-1]["text"])'
"""


class TestGoose(HarnessConformance):
    @pytest.fixture
    def backend(self, with_goose):
        return with_goose

    @pytest.fixture
    def make_harness(self):
        return lambda base_url: command_harness(GOOSE, model="local/coder", base_url=base_url)


@pytest.mark.parametrize(
    "prompt", ["- $(id) 'café'\n\nmore", "x" * 3_000_000], ids=["odd", "large"]
)
async def test_the_prompt_is_stdin_and_the_reply_is_stdout(start_agent, prompt):
    agent = await start_agent(command_harness("echo working >&2; cat; echo"))

    reply = await agent.send(prompt)

    assert (reply.status, reply.text) == ("completed", prompt)
    assert (reply.usage, reply.cost_usd) == (None, None)
    assert agent.transcript.final_message == prompt


async def test_a_list_goes_through_no_shell_and_need_not_read_its_prompt(start_agent):
    agent = await start_agent(command_harness(["echo", "$HOME; *"]))

    assert (await agent.send("x" * 3_000_000)).text == "$HOME; *"


async def test_a_second_turn_runs_it_again_with_only_the_new_prompt(start_agent):
    harness = command_harness('echo "$REEVAL_SESSION $REEVAL_TURN $(cat)"')
    agent, other = await start_agent(harness), await start_agent(harness)

    session, *first = (await agent.send("one")).text.split()

    assert first == ["1", "one"]
    assert (await agent.send("two")).text.split() == [session, "2", "two"]
    assert session not in (await other.send("one")).text


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("echo half; echo broke >&2; exit 3", "code 3. Its stderr ends:\nbroke"),
        (["no-such-agent"], "code 127.*\n.*no-such-agent"),
    ],
)
async def test_a_failing_exit_is_an_infra_error(start_agent, line, told):
    agent = await start_agent(command_harness(line))

    with pytest.raises(ReevalError, match=told) as raised:
        await agent.send("go")
    assert raised.value.code is Code.HARNESS_FAILED


async def test_a_reply_past_the_limit_is_refused_and_what_came_is_kept(start_agent, monkeypatch):
    monkeypatch.setattr(command, "MAX_REPLY_BYTES", 1 << 20)
    agent = await start_agent(command_harness("yes"))

    with pytest.raises(ReevalError, match="more than 1 MB") as raised:
        await asyncio.wait_for(agent.send("go"), 60)
    assert raised.value.code is Code.LIMIT_EXCEEDED
    assert isinstance(agent.transcript.events[1], Message)


def test_checks_of_tools_are_refused_and_never_false(project, monkeypatch):
    monkeypatch.setenv("REEVAL_ALLOW_UNSANDBOXED", "1")
    project.config("{sandbox: {kind: fake}, harness: {kind: command, command: cat}}")
    project.evals("""
        async def test_plainly(c):
            assert not (await c.send("hi")).ran("rm")

        async def test_in_a_branch(c):
            if await c.send("hi"):
                assert not c.called_tool("read")
    """)

    planned, attempted = project.run("-k", "plainly"), project.run("-k", "branch")

    assert (planned.code, "cannot report" in planned.out) == (2, True)
    assert (attempted.code, attempted.attempt["outcome"]) == (3, "infra_error")
