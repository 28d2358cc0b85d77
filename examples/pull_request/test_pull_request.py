"""Does a pull request make a library harder for an agent to use?

    sh examples/pull_request/make_demo.sh
    pytest examples/pull_request

This exits 1, since the demo's branch leaves its README out of date. In a repository of your own,
use git(".") and have CI set BASE_REF and HEAD_REF. The gate "not_worse" fails only on the verdict
"made it worse", so noise seldom blocks a merge.
"""

import os

import pytest

from pytest_reeval import Attempt, Environment, git

base = Environment("base", workspace=git("demo", ref=os.environ.get("BASE_REF", "main")))
head = Environment("head", workspace=git("demo", ref=os.environ.get("HEAD_REF", "rename")))


@pytest.mark.reeval(runs=5)
@pytest.mark.compare(baseline=base, variants=[head], gate="not_worse")
async def test_follows_the_readme(c: Attempt):
    await c.send("Going by the README, write hello.py, which greets Ada.")

    assert await c.has_file("hello.py"), "writes the script"
    ran = await c.exec("python3 hello.py")
    assert ran, "the script runs"
    assert "Ada" in ran.stdout, "it greets Ada"
