import pytest

from pytest_reeval.testing import ScriptedModel

JUDGED = """
@pytest.mark.reeval(runs=12)
async def test_e(c):
    await c.send("x")
    assert await c.judge("Is it fine?")
"""
PRICE = "prices: {house: {input: 0, output: 100}}"
REPLY = ScriptedModel.usage


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def run(project, model):
    def run(config, *arguments, evals=JUDGED):
        judge = f"judge: {{model: anthropic/house, base_url: '{model.url}'}}"
        project.config(f"sandbox: {{kind: fake}}\nharness: {{kind: fake}}\n{judge}\n{config}")
        project.evals(evals)
        return project.run(*arguments)

    return run


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_dollars_are_capped_across_workers_and_judges(run, model, processes):
    # A reply costs $0.002 and at the lowest limit could cost $0.0512: there is room for five.
    result = run(f"{PRICE}\nbudget: {{usd: 0.06}}", processes)

    assert len(model.requests) == 5
    assert (result.code, result.record["status"]) == (1, "budget")
    summary = result.record["summary"]
    assert (summary["pass"], summary["fail"], summary["skipped"]) == (5, 0, 7)
    assert summary["costUsd"] == pytest.approx(0.01)
    assert result.outcomes["failed"] == 1
    assert "the budget stopped the run: budget.usd is $0.06" in result.out


def test_tokens_are_capped_with_no_price(run, model):
    result = run("budget: {tokens: 10000}", "--reeval-runs=90")

    assert (result.code, result.record["status"]) == (1, "budget")
    assert 0 < len(model.requests) * REPLY.total <= 10_000
    assert result.record["summary"]["pass"] == len(model.requests) < 90
    assert "house has no known price" in result.record["notes"][0]


def test_dollars_cannot_be_capped_with_no_price(run, model):
    result = run("budget: {usd: 5}")

    assert (result.code, result.record) == (2, None)
    # One short request shows that the name is no alias of a model that has a price.
    assert [request.body["max_tokens"] for request in model.requests] == [16]
    assert 'prices: {"house": {input: 3, output: 15}}' in " ".join(result.out.split())


def test_too_many_attempts_run_only_when_forced(run, model):
    refused = run("budget: {attempts: 11}")
    assert (refused.code, refused.record, model.requests) == (2, None, [])
    assert "this run plans 12 attempts, over budget.attempts 11" in refused.out

    assert run("budget: {attempts: 11}", "--reeval-force").code == 0


def test_past_the_duration_running_attempts_finish_and_the_rest_are_skipped(run):
    evals = "async def test_e(c):\n    await asyncio.sleep(0.2)\n    assert c.n"
    result = run("runs: 3\nconcurrency: 1\nbudget: {duration: 100ms}", evals=evals)

    assert [attempt["outcome"] for attempt in result.attempts] == ["pass", "skipped", "skipped"]
    assert (result.code, result.record["status"]) == (1, "budget")


def test_a_dry_run_spends_nothing_and_estimates_from_history(run, model):
    evals = JUDGED + "@pytest.mark.skip\nasync def test_skipped(c): ..."
    first = run(PRICE, "--reeval-dry-run", evals=evals)
    assert (first.code, first.record, model.requests) == (0, None, [])
    assert "12 x fake/-/fake" in first.out
    assert "2 evals, 12 attempts" in first.out
    assert "No estimate" in first.out

    run(PRICE)
    later = run(PRICE, "--reeval-dry-run", "--reeval-runs=1000", "--reeval-budget-usd=1")
    assert "and $2.00" in later.out
    assert "That is over the budget" in later.out


def test_a_real_agent_that_the_budget_cuts_short_gets_no_verdict(project, docker_engine):
    with ScriptedModel() as model:
        project.config(f"""
            harness: {{kind: claude-code, model: claude-sonnet-4-5, base_url: "{model.url}"}}
            budget: {{tokens: 1000}}
        """)
        project.evals("async def test_e(c): assert (await c.send('x')).text == 'Done.'")
        result = project.run("-n2", "--reeval-runs=2")

    assert (result.code, result.record["status"], model.requests) == (1, "budget", [])
    assert [attempt["outcome"] for attempt in result.attempts] == ["skipped", "skipped"]
