import json

from measuring import PYTEST, timed


class Reeval:
    name = "pytest-reeval"
    task = "reeval"

    def __init__(self, spread="--reeval-concurrency", test="test_join"):
        self._spread = spread
        self._test = test

    def can_run(self, workload):
        return True

    def run(self, workload, folder):
        test = "test_commands" if workload.commands else self._test
        options = [f"--reeval-runs={workload.attempts}", f"{self._spread}={workload.concurrency}"]
        command = [*PYTEST, f"test_workloads.py::{test}", *options]
        return timed(command, folder, workload.variables, codes=(0, 1))

    def passes(self, folder):
        (record,) = folder.glob(".reeval/runs/*.json")
        return json.loads(record.read_text())["summary"]["pass"]
