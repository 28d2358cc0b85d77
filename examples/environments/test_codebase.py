"""An existing codebase, graded by tests that the agent never sees."""

import pytest

from pytest_reeval import Attempt, Environment, directory

# For a repository at a commit, use workspace=git("github:acme/shop", ref="v1.2.0").
shop = Environment("shop", files=directory("shop"), setup="python3 -m compileall -q cart")


@pytest.mark.reeval(environment=shop)
async def test_fixes_the_negative_total(c: Attempt):
    turn = await c.send("A large discount makes a cart's total negative. Fix that.")

    assert turn.changed("cart/"), "changes the code"
    sealed = await c.seal(keep=["/cart/"], files={"tests": directory("hidden")})
    assert await sealed.exec("python3 -m unittest tests/check_*.py"), "old and hidden tests pass"
