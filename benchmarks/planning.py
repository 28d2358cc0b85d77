"""What planning 10,000 attempts adds to pytest's own collection of as many items.

    python benchmarks/planning.py

Each shape is planned as evals by a dry run, which includes importing the plugin. It is set against
collecting bare tests, and against collecting the ordinary tests that are most like evals: async,
with a parametrized fixture. The figures are processor time, the least of several runs.
"""

import tempfile
from pathlib import Path

from measuring import PYTEST, least_processor_time

ITEMS = 10_000

CONFIG = "sandbox: {kind: fake}\nharness: {kind: fake}\n"
PRELUDE = "import pytest\n@pytest.fixture\ndef own(): pass\n"
CASES = f"@pytest.mark.parametrize('n', range({ITEMS}))\n"
ALIKE = "@pytest.mark.asyncio\n@pytest.mark.parametrize('own', range({}), indirect=True)\n"


def functions(keyword: str, arguments: str) -> str:
    return "".join(f"{keyword} test_{n}({arguments}): pass\n" for n in range(ITEMS))


SHAPES = {
    "one eval's runs": (
        CASES + "def test(n): pass",
        ALIKE.format(ITEMS) + "async def test(own): pass",
        f"@pytest.mark.reeval(runs={ITEMS})\nasync def test(c): pass",
    ),
    "cases": (
        CASES + "def test(n): pass",
        ALIKE.format(1) + CASES + "async def test(own, n): pass",
        CASES + "async def test(c, n): pass",
    ),
    "functions": (
        functions("def", ""),
        "pytestmark = [pytest.mark.asyncio, pytest.mark.parametrize('own', [1], indirect=True)]\n"
        + functions("async def", "own"),
        functions("async def", "c"),
    ),
}


def seconds(source: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "reeval.yaml").write_text(CONFIG)
        Path(folder, "test_many.py").write_text(PRELUDE + source)
        return least_processor_time([*PYTEST, "-qq", *arguments], folder)


if __name__ == "__main__":
    print(f"{f'{ITEMS:,} attempts, as':<20}{'bare':>8}{'alike':>8}{'evals':>8}")
    for name, (*tests, evals) in SHAPES.items():
        times = [seconds(source, "--collect-only", "-pno:reeval") for source in tests]
        times.append(seconds(evals, "--reeval-dry-run"))
        print(f"{name:<20}" + "".join(f"{time:>7.2f}s" for time in times))
