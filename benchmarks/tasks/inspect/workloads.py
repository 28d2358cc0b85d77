"""The workloads as an Inspect task."""

import json
import os
import time
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

TIMES = Path(__file__).with_name("times.json")


@solver
def solution():
    async def solve(state, generate):
        times = []
        for _ in range(int(os.environ["BENCHMARK_COMMANDS"])):
            started = time.perf_counter()
            assert (await sandbox().exec(["true"])).success
            times.append(time.perf_counter() - started)
        if times:
            TIMES.write_text(json.dumps(times))
        await sandbox().exec(["sh", "-c", os.environ["BENCHMARK_SOLUTION"]])
        return state

    return solve


@scorer(metrics=[accuracy()])
def checks():
    async def score(state, target):
        done = await sandbox().exec(["sh", "-c", os.environ["BENCHMARK_CHECKS"]])
        passed = done.success and await sandbox().read_file("all.txt") == "a\nb\nc\n"
        return Score(value=CORRECT if passed else INCORRECT)

    return score


@task
def join():
    files = {"a.txt": "a\n", "b.txt": "b\n", "c.txt": "c\n"}
    return Task(
        dataset=[Sample("Join a.txt, b.txt and c.txt into all.txt.", files=files)],
        solver=solution(),
        scorer=checks(),
        sandbox=("docker", "compose.yaml") if os.environ["BENCHMARK_IMAGE"] else "local",
    )
