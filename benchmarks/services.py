"""What a service adds to an attempt, through pytest and Docker.

python benchmarks/services.py

It needs the image reeval-test-plain, which .ci/base-images makes.
"""

import statistics
import tempfile
from pathlib import Path

from measuring import PYTEST, heading, row, timed

RUNS = 8
ROUNDS = 3

CONFIG = """
harness: {kind: fake, files: {changed.txt: by the agent}}
sandbox: {kind: docker, image: reeval-test-plain}
"""
EVALS = """
import pytest
from pytest_reeval import Environment, service

LISTEN = "import _signal, _socket; (s := _socket.socket()).bind(('', 80)); s.listen()"
LISTEN += "; _signal.pause()"
server = service("reeval-test-plain", command=["python3", "-Sc", LISTEN], ready=80)

def eval_with(**services):
    @pytest.mark.reeval(environment=Environment("e", services=services))
    async def test(c):
        assert (await c.send("Go.")).changed("changed.txt")

    return test

test_none, test_one, test_two = eval_with(), eval_with(a=server), eval_with(a=server, b=server)
"""
TITLES = {"none": "no service", "one": "one service", "two": "two on the same port"}


def main(project: Path) -> None:
    (project / "reeval.yaml").write_text(CONFIG)
    (project / "test_it.py").write_text(EVALS)

    def seconds(name: str, runs: int) -> float:
        options = [f"--reeval-runs={runs}", "--reeval-concurrency=1"]
        return timed([*PYTEST, f"test_it.py::test_{name}", *options], project).seconds

    seconds("none", 1)  # Makes what the engine lacks.
    rounds = [{name: seconds(name, RUNS) / RUNS for name in TITLES} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in TITLES}
    heading(f"{RUNS} attempts in turn", "each", "more")
    for name, title in TITLES.items():
        row(title, f"{medians[name]:.2f} s", f"{medians[name] - medians['none']:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
