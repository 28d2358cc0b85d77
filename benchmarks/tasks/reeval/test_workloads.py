"""The workloads as evals."""

import asyncio
import json
import os
import time
from pathlib import Path

import pytest

from pytest_reeval import Environment, claude_code, docker, fake_harness, fake_sandbox

IMAGE = os.environ["BENCHMARK_IMAGE"]
MODEL_URL = os.environ["BENCHMARK_MODEL_URL"]

pytestmark = pytest.mark.reeval(
    sandbox=docker(image=IMAGE) if IMAGE else fake_sandbox(),
    environment=Environment("seeded", files={"a.txt": "a\n", "b.txt": "b\n", "c.txt": "c\n"}),
    harness=claude_code(os.environ["BENCHMARK_MODEL"], base_url=MODEL_URL)
    if MODEL_URL
    else fake_harness(script=[[{"exec": os.environ["BENCHMARK_SOLUTION"]}]]),
)


async def test_join(c):
    await c.send("Join a.txt, b.txt and c.txt into all.txt.")

    assert await c.exec(os.environ["BENCHMARK_CHECKS"])
    assert await c.read_file("all.txt") == "a\nb\nc\n"


@pytest.fixture(scope="module")
def everyone(pytestconfig):
    return asyncio.Barrier(int(pytestconfig.getoption("reeval_runs")))


async def test_together(c, everyone):
    await everyone.wait()  # An eval's body starts once its sandbox is up.
    await test_join(c)


async def test_commands(c):
    times, codes = [], set()
    for _ in range(int(os.environ["BENCHMARK_COMMANDS"])):
        started = time.perf_counter()
        codes.add((await c.exec("true")).exit_code)
        times.append(time.perf_counter() - started)
    Path("times.json").write_text(json.dumps(times))

    assert codes == {0}
