"""A run that cannot spend more than it may.

    pytest examples/budget                           # within the budget: exit 0
    pytest examples/budget --reeval-dry-run          # the likely time and cost, from that run
    pytest examples/budget --reeval-profile=nightly  # too many attempts: exit 2, and nothing runs
    pytest examples/budget --reeval-budget-usd=0.01  # a request could cost more: exit 1

A request is sent only if its worst case fits in what is left, so the cap is never passed.
"""

import os

import pytest

from pytest_reeval import Attempt


@pytest.mark.reeval(judge={"base_url": os.environ.get("JUDGE_URL")})
@pytest.mark.parametrize("name", ["x", "tmp", "data2"])
async def test_reports_what_it_did(c: Attempt, name):
    await c.send(f"Give the variable {name} a better name.")

    assert await c.judge("Does the final message say what was changed?")
