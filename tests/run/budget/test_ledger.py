import asyncio
import itertools
import random
from collections import Counter
from statistics import fmean

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.budget import BudgetRequest, Spend
from pytest_reeval.run.budget import ledger as module
from pytest_reeval.run.budget.ledger import Ledger, caps_of

KINDS = "cell", "harness"

RATE = 25e-6
"""Dollars for a token of output."""


def need(usd, output=1, *, least=None, attempt=None, is_agent=True):
    return BudgetRequest(
        provider="p",
        attempt=attempt,
        is_agent=is_agent,
        input=Spend(usd),
        per_token=Spend(RATE),
        output=output,
        lowered=(least or output, output),
    )


async def is_waiting(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return not task.done()


async def spend(ledger, attempt, usd):
    await ledger.reserve(0, need(usd, attempt=attempt))
    await ledger.settle(0, Spend(usd))


async def test_a_request_waits_for_room_and_is_refused_only_when_none_can_come():
    ledger = Ledger(caps_of(1, None))
    await ledger.reserve(1, need(0.7))
    second = asyncio.create_task(ledger.reserve(2, need(0.7)))
    assert await is_waiting(second)

    await ledger.settle(1, Spend(0.2))
    await second
    await ledger.settle(2, Spend(0.2))
    with pytest.raises(ReevalError, match=r"budget.usd is \$1.00, \$0.40 is spent"):
        await ledger.reserve(3, need(0.7))


async def test_a_request_that_is_withdrawn_holds_nothing():
    ledger = Ledger(caps_of(1, None))
    await ledger.reserve(1, need(0.7))
    second = asyncio.create_task(ledger.reserve(2, need(0.7)))
    await asyncio.sleep(0)
    await ledger.settle(2, Spend())
    await ledger.settle(1, Spend())
    await second
    assert not ledger.reserved


async def test_the_output_limit_is_lowered_only_as_far_as_the_attempts_must_share():
    ledger = Ledger(caps_of(2, None))
    await ledger.admit("0", KINDS)
    assert await ledger.reserve(9, need(0.05, 64_000, least=512, attempt="0")) == 64_000
    await ledger.settle(9, Spend())

    for n in range(1, 8):
        await ledger.admit(str(n), KINDS)
    limits = [
        await ledger.reserve(n, need(0.05, 64_000, least=512, attempt=str(n))) for n in range(4)
    ]
    assert limits == [18_000] * 4

    for ticket in range(8):
        await ledger.settle(ticket, Spend(), 100)
        await ledger.reserve(ticket + 4, need(0)) if ticket < 4 else None
    assert await ledger.reserve(0, need(0.05, 64_000, least=512, attempt="0")) == 8000


async def test_a_younger_attempt_waits_for_an_older_one_but_its_judge_does_not():
    ledger = Ledger(caps_of(10, None))
    ledger.learn(KINDS, Spend(4))
    assert [await ledger.admit(id, KINDS) for id in "ab"] == [None, None]
    third = asyncio.create_task(ledger.admit("c", KINDS))
    await spend(ledger, "a", 5)

    younger = asyncio.create_task(spend(ledger, "b", 1))
    assert await is_waiting(younger)
    assert await ledger.reserve(1, need(1, attempt="b", is_agent=False))
    await ledger.settle(1, Spend())
    ledger.end("a", is_finished=True)
    await younger
    await spend(ledger, "b", 3)
    assert await is_waiting(third)
    ledger.end("b", is_finished=True)
    assert "$9.00 is spent, and another attempt would need about $7.33" in await third


async def test_an_older_attempt_that_calls_no_model_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(module, "IDLE_SECONDS", 0.01)
    ledger = Ledger(caps_of(10, None))
    assert [await ledger.admit(id, KINDS) for id in "ab"] == [None, None]
    await spend(ledger, "a", 5)

    await spend(ledger, "b", 1)

    assert ledger.spent.usd == 6


async def test_a_dear_eval_does_not_keep_another_from_starting():
    ledger = Ledger(caps_of(1, None))
    await ledger.admit("a", KINDS)
    await spend(ledger, "a", 0.6)
    ledger.end("a", is_finished=True)

    assert await ledger.admit("b", ["another cell", "harness"]) is None
    await spend(ledger, "b", 0.001)
    ledger.end("b", is_finished=True)
    assert "another attempt would need" in await ledger.admit("c", KINDS)


@pytest.mark.parametrize("ending", ["time", "hang up"])
async def test_no_agent_is_kept_waiting_for_longer_than_it_can(monkeypatch, ending):
    monkeypatch.setattr(module, "MAX_WAIT_SECONDS", 0.05 if ending == "time" else 600)
    ledger = Ledger(caps_of(10, None))
    assert [await ledger.admit(id, KINDS) for id in "ab"] == [None, None]
    await spend(ledger, "a", 5)
    waiting = asyncio.create_task(ledger.reserve(1, need(1, attempt="b")))
    assert await is_waiting(waiting)

    if ending == "hang up":
        waiting.cancel()
        await ledger.settle(1, Spend())
        waiting = ledger.reserve(2, need(1, attempt="b"))

    assert await waiting == 1


async def test_a_closed_ledger_refuses_those_that_wait():
    ledger = Ledger(caps_of(1, None))
    await ledger.reserve(1, need(0.7))
    second = asyncio.create_task(ledger.reserve(2, need(0.7)))
    await asyncio.sleep(0)

    ledger.close(ReevalError(Code.BUDGET_SPENT, "no disk"))

    with pytest.raises(ReevalError, match="no disk"):
        await second


async def simulate(chance, *, usd, costs, concurrency, requests=20, cut=0.0):
    """Gives the cost of each attempt that finished, and all that the provider charged."""
    ledger, tickets, waiting = Ledger(caps_of(usd, None)), itertools.count(), enumerate(costs)
    finished, charged, paid = [], [], Counter()

    async def ask(id, cost):
        prompt, length, least = cost / 2, int(cost / 2 / RATE) + 1, 512
        while True:
            # A prompt is mostly read from the cache, and is reserved as if none of it were.
            ticket, worst = (
                next(tickets),
                need(2 * prompt, max(64_000, length), least=least, attempt=id),
            )
            try:
                limit = await ledger.reserve(ticket, worst)
            except ReevalError:
                await ledger.settle(ticket, Spend())
                raise
            for _ in range(chance.randint(1, 9)):
                await asyncio.sleep(0)
            was_cut = chance.random() < cut
            written = min(limit, chance.randint(0, length) if was_cut else length)
            charged.append(prompt + written * RATE)
            estimate = 2 * prompt + min(limit, 3 * written) * RATE
            await ledger.settle(ticket, Spend(estimate if was_cut else charged[-1]), written)
            paid[id] += estimate if was_cut else charged[-1]
            assert sum(charged) <= ledger.spent.usd + 1e-9 <= usd + 2e-9
            if not was_cut and length <= limit:
                return
            least = least if was_cut else min(2 * limit, 64_000)

    async def work():
        for n, cost in waiting:
            if await ledger.admit(str(n), KINDS):
                continue
            try:
                for _ in range(requests):
                    await ask(str(n), cost / requests)
            except ReevalError:
                ledger.end(str(n), is_finished=False)
            else:
                ledger.end(str(n), is_finished=True)
                finished.append(paid[str(n)])

    await asyncio.gather(*(work() for _ in range(concurrency)))
    return finished, ledger.spent.usd


@pytest.mark.parametrize("requests", [1, 2, 3, 5, 10, 50])
async def test_a_budget_for_six_of_ten_attempts_buys_five_or_more(requests):
    finished, _ = await simulate(
        random.Random(0), usd=25, costs=[3.75] * 10, concurrency=8, requests=requests
    )

    assert len(finished) >= 5


async def test_the_cap_is_never_passed_and_most_of_it_buys_results():
    useful = []
    for chance in map(random.Random, range(150)):
        typical, room = chance.uniform(0.2, 5), chance.uniform(5, 15)
        spread = chance.choice([0, 0.3, 0.8])
        costs = [typical * chance.lognormvariate(-(spread**2) / 2, spread) for _ in range(60)]
        finished, spent = await simulate(
            chance,
            usd=typical * room,
            costs=costs,
            concurrency=chance.choice([1, 4, 8, 32]),
            requests=chance.randint(3, 20),
            cut=chance.choice([0, 0.05, 0.2]),
        )
        useful.append(sum(finished) / spent)

    assert fmean(useful) >= 0.7
