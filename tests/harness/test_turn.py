import asyncio

import pytest

from pytest_reeval import fake_harness
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage
from pytest_reeval.harness import turn
from pytest_reeval.harness.base import Reply
from pytest_reeval.harness.turn import provider_fault
from pytest_reeval.models.calls import ModelCall


def ok(side=False, model="main"):
    usage = Usage(input=10)
    return ModelCall(status=200, usage=usage, cost_usd=0.5, model=model, offers_tools=not side)


def failed(side=False):
    error = ReevalError(Code.PROVIDER_FAILED, "overloaded")
    return ModelCall(status=529, usage=Usage(), cost_usd=0, error=error, offers_tools=not side)


@pytest.mark.parametrize(
    ("calls", "when_completed", "when_failed"),
    [
        pytest.param([], False, False, id="no calls"),
        pytest.param([ok(), failed()], True, True, id="the last failed"),
        pytest.param([failed(), failed(), ok()], False, False, id="overcome"),
        pytest.param([failed(), ok(side=True)], True, True, id="only a side request got through"),
        pytest.param([ok(), failed(side=True)], False, True, id="a side request failed last"),
        pytest.param([failed(side=True), ok()], False, False, id="a side request failed first"),
        pytest.param([failed(side=True)], True, True, id="an agent without tools"),
        pytest.param([failed(), ModelCall(offers_tools=True)], True, True, id="retry unanswered"),
    ],
)
def test_provider_fault(calls, when_completed, when_failed):
    assert bool(provider_fault(calls)) is when_completed
    assert bool(provider_fault(calls, turn_failed=True)) is when_failed


@pytest.fixture
async def agent(start_agent, monkeypatch):
    """A conversation whose session a test replaces by setting `agent.session.send`."""
    monkeypatch.setattr(turn, "_WATCH_INTERVAL_SECONDS", 0.001)
    return await start_agent(fake_harness())


def act(agent, calls, outcome):
    async def send(prompt, transcript):
        agent.meter.calls += calls
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    agent.session.send = send
    return agent.send("go")


@pytest.mark.parametrize(
    "outcome",
    [
        Reply(text="Ran into this error: overloaded"),
        Reply(text="", error="API error"),
        ReevalError(Code.HARNESS_FAILED, "exited with code 1"),
    ],
)
async def test_the_providers_failure_is_raised_whatever_the_agent_says(agent, outcome):
    with pytest.raises(ReevalError, match="overloaded"):
        await act(agent, [ok(), failed()], outcome)
    assert agent.transcript.events[-1].status == "error"


async def test_a_dead_sandbox_is_not_blamed_on_the_provider(agent):
    with pytest.raises(ReevalError, match="died"):
        await act(agent, [failed()], ReevalError(Code.SANDBOX_FAILED, "died"))


async def test_a_turn_is_measured_by_its_own_calls(agent):
    agent.meter.calls += [ok(), failed()]
    calls = [failed(), ok(), ok(side=True, model="small")]

    reply = await act(agent, calls, Reply(text="", usage=Usage(input=1)))

    assert (reply.usage, reply.cost_usd, reply.model) == (Usage(input=20), 1, "main")


async def test_where_the_proxy_could_not_count_the_agents_own_usage_stands(agent):
    uncounted = ModelCall(status=200, offers_tools=True)

    reply = await act(agent, [uncounted, ok()], Reply(text="", usage=Usage(input=1)))

    assert (reply.usage, reply.cost_usd) == (Usage(input=1), None)


async def test_a_fatal_error_stops_the_agent_before_it_is_raised(agent):
    stopped = []

    async def send(prompt, transcript):
        agent.ready.proxy.fatal.set_result(ReevalError(Code.KEY_REJECTED, "bad key"))
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            stopped.append(True)

    agent.session.send = send
    with pytest.raises(ReevalError, match="bad key"):
        await agent.send("go")
    assert stopped


def retrying(agent, rounds):
    async def send(prompt, transcript):
        for calls in rounds:
            agent.meter.calls += calls
            await asyncio.sleep(0.01)
        return Reply(text="Got there.")

    agent.session.send = send
    return agent.send("go")


async def test_an_agent_that_would_retry_for_ever_is_stopped(agent, monkeypatch):
    monkeypatch.setattr(turn, "RETRY_SECONDS", 0.05)

    with pytest.raises(ReevalError, match="overloaded"):
        await retrying(agent, iter(lambda: [failed(), ok(side=True)], None))


@pytest.mark.parametrize(
    "rounds",
    [
        pytest.param([[failed()], [], [], [], [ok()]], id="a slow retry"),
        pytest.param([*([ok(), failed()] for _ in range(5)), [ok()]], id="progress between faults"),
    ],
)
async def test_an_agent_that_is_getting_somewhere_is_not(agent, monkeypatch, rounds):
    monkeypatch.setattr(turn, "RETRY_SECONDS", 0)

    assert (await retrying(agent, rounds)).text == "Got there."
