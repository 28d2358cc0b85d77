import asyncio
import random

import pytest

from pytest_reeval.run.ledger import Ledger
from pytest_reeval.spec.errors import ReevalError


async def test_a_request_waits_for_room_and_is_refused_only_when_none_can_come():
    ledger = Ledger(tokens=None, usd=1)
    await ledger.reserve(1, 0, 0.7)
    second = asyncio.create_task(ledger.reserve(2, 0, 0.7))
    await asyncio.sleep(0)
    assert not second.done()

    await ledger.settle(1, 0, 0.2)
    await second
    await ledger.settle(2, 0, 0.2)
    with pytest.raises(ReevalError, match=r"budget.usd is \$1.00, \$0.40 is spent"):
        await ledger.reserve(3, 0, 0.7)


async def test_a_request_that_is_withdrawn_holds_nothing():
    ledger = Ledger(tokens=10, usd=1)
    await ledger.reserve(1, 10, 0)
    second = asyncio.create_task(ledger.reserve(2, 10, 0))
    await asyncio.sleep(0)
    await ledger.settle(2, 0, 0)
    await ledger.settle(1, 0, 0)
    await second
    assert not ledger.reserved


@pytest.mark.parametrize("seed", range(5))
async def test_no_order_of_requests_passes_the_cap(seed):
    ledger, chance = Ledger(tokens=1000, usd=1), random.Random(seed)

    async def request(ticket):
        worst = chance.randint(1, 200)
        await ledger.reserve(ticket, worst, 0)
        assert ledger.spent.tokens + sum(each.tokens for each in ledger.reserved.values()) <= 1000
        for _ in range(chance.randint(0, 5)):
            await asyncio.sleep(0)
        await ledger.settle(ticket, chance.randint(0, worst), 0)

    ends = await asyncio.gather(*map(request, range(100)), return_exceptions=True)
    assert {type(end) for end in ends} == {type(None), ReevalError}
    assert 800 < ledger.spent.tokens <= 1000
