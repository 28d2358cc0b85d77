"""One eval for each feature. Each makes as many attempts as BENCHMARK_SIZE says."""

import os

import pytest

from pytest_reeval import Environment, fake_harness, mcp, secret, skill

SIZE = int(os.environ["BENCHMARK_SIZE"])
MODEL = os.environ["BENCHMARK_MODEL"]

pytestmark = pytest.mark.reeval(runs=SIZE)

plain = Environment("plain")
house = plain.extend("house", skills=[skill.local("house")])
learner = fake_harness(text="Hello", with_skill={"text": "Ahoy"})


async def test_plain(c):
    await c.send("Greet.")
    assert await c.has_file("greet.txt", "Hello")


@pytest.mark.reeval(runs=1)
@pytest.mark.parametrize("n", range(SIZE))
async def test_cases(c, n):
    await test_plain(c)


@pytest.mark.reeval(runs=1, harness=learner, pool=True)
@pytest.mark.compare(baseline=plain, variants=[house], min_lift=0.1)
@pytest.mark.parametrize("n", range(SIZE // 2))
async def test_compare(c, n):
    assert (await c.send("Greet.")).text == "Ahoy"


@pytest.mark.reeval(runs=SIZE // 2, harness=fake_harness(files={"a": ""}, flake_rate=0.05))
@pytest.mark.compare(baseline=plain, variants=[house], gate="none")
async def test_undecided(c):
    assert (await c.send("Greet.")).changed("a")


@pytest.mark.reeval(gate={"pass_rate": 0.5})
async def test_failures(c):
    await c.send("Greet.")
    assert await c.has_file("greet.txt", "Hello" if c.n % 2 else "Ahoy")


@pytest.mark.reeval(harness=fake_harness(script=[[{"exec": "echo more >> log"}]]))
async def test_turns(c):
    for _ in range(5):
        assert (await c.send("Go on.")).changed("log")


@pytest.mark.reeval(judge={"model": "anthropic/claude-haiku-5-5", "base_url": MODEL})
async def test_judge(c):
    await c.send("Greet.")
    assert await c.judge("Is it polite?")


async def test_seal(c):
    await c.send("Greet.")
    sealed = await c.seal(keep=["*.txt"], files={"check.sh": "grep Hello greet.txt"})
    assert await sealed.exec("sh check.sh")


@pytest.mark.reeval(environment=Environment("set-up", setup="echo ready > state"))
async def test_setup(c):
    await test_plain(c)


@pytest.mark.reeval(
    environment=Environment("mock", mcp={"clock": mcp.mock([{"name": "now", "returns": "noon"}])}),
    harness=fake_harness(script=[[{"mcp": "clock/now"}]]),
)
async def test_mcp(c):
    assert (await c.send("Tell the time.")).called_mcp("clock", "now")


@pytest.mark.reeval(
    env={"SERVICE_KEY": secret(hosts=["service.test"])},
    harness=fake_harness(script=[[{"exec": 'echo "$SERVICE_KEY" > key'}]]),
)
async def test_secret(c):
    await c.send("Show the key.")
    assert await c.has_file("key")
    assert not await c.has_file("key", os.environ["SERVICE_KEY"])
