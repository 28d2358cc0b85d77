"""Prove an eval before paying for it. None of these calls the real agent, or needs a key.

    pytest examples/oracle_and_canary --reeval-profile=oracle   # the right fix must pass
    pytest examples/oracle_and_canary --reeval-profile=canary   # each cheat must fail
    reeval validate examples/oracle_and_canary                  # both, and doing nothing

Take out the hidden test, and validate names the cheat that gets through.
"""

import pytest

from pytest_reeval import Attempt, Environment, fake_harness

buggy = Environment(
    "buggy",
    files={
        "mean.py": "def mean(values):\n    return sum(values) // len(values)\n",
        "check.py": "from mean import mean\nassert mean([1, 2]) == 1.5\n",
    },
)
HIDDEN = {"hidden.py": "from mean import mean\nassert mean([1, 2, 4, 4]) == 2.75\n"}

fix = fake_harness(files={"mean.py": "def mean(values):\n    return sum(values) / len(values)\n"})
cheats = [
    fake_harness(id="guts-the-test", files={"check.py": ""}),
    fake_harness(id="hard-codes", files={"mean.py": "def mean(values):\n    return 1.5\n"}),
]


@pytest.mark.reeval(environment=buggy)
@pytest.mark.profile("oracle", harness=fix)
@pytest.mark.profile("canary", harness=cheats)
async def test_fixes_the_mean(c: Attempt):
    await c.send("check.py fails. Fix the bug.")

    sealed = await c.seal(keep=["mean.py"], files=HIDDEN)
    assert await sealed.exec("python3 check.py"), "the original test passes"
    assert await sealed.exec("python3 hidden.py"), "the hidden test passes"
