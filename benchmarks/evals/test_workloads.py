"""The workloads as evals. ../harbor has the same ones, and ../overhead.py runs both."""

import json
import os
import time
from pathlib import Path

import pytest

from pytest_reeval import Environment, docker, fake_harness

SOLUTION = f"sleep {os.environ['BENCHMARK_SLEEP']}; cat a.txt b.txt c.txt > all.txt"

pytestmark = pytest.mark.reeval(
    sandbox=docker(image=os.environ["BENCHMARK_IMAGE"]),
    environment=Environment("seeded", files={"a.txt": "a\n", "b.txt": "b\n", "c.txt": "c\n"}),
    harness=fake_harness(script=[[{"exec": SOLUTION}]]),
)


async def test_join(c):
    await c.send("Join a.txt, b.txt and c.txt into all.txt.")

    assert await c.exec("test -f all.txt")
    assert await c.exec("grep -q a all.txt")
    assert await c.exec("grep -q b all.txt")
    assert await c.exec("grep -q c all.txt")
    assert await c.exec('test "$(wc -l < all.txt)" -eq 3')
    assert await c.read_file("all.txt") == "a\nb\nc\n"


async def test_commands(c):
    times, codes = [], set()
    for _ in range(int(os.environ["BENCHMARK_COMMANDS"])):
        started = time.perf_counter()
        codes.add((await c.exec("true")).exit_code)
        times.append(time.perf_counter() - started)
    Path("times.json").write_text(json.dumps(times))

    assert codes == {0}
