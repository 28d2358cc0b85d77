"""Time each feature through pytest, xdist and `reeval run`, at a usual size and at ten times that.

    python benchmarks/features.py [FEATURE...]

The sandbox is a folder, so that Docker's time does not hide the features' own.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import PYTEST, REEVAL, heading, row, timed

from pytest_reeval.testing import ScriptedModel

SIZES = (20, 200)
FRONTS = {"pytest": PYTEST, "-n 2": [*PYTEST, "-n2"], "reeval run": [*REEVAL, "run"]}

FEATURES = {
    "plain": ("test_plain",),
    "cases": ("test_cases",),
    "compare": ("test_compare",),
    "early-stop": ("test_undecided", "--reeval-early-stop"),
    "failures": ("test_failures",),
    "turns": ("test_turns",),
    "judge": ("test_judge",),
    "seal": ("test_seal",),
    "setup": ("test_setup",),
    "mcp": ("test_mcp",),
    "secret": ("test_secret",),
    "record": ("test_plain", "--reeval-record"),
    "regrade": ("test_plain", "--reeval-regrade=latest"),
}


def seconds(front, feature, size, model):
    test, *options = FEATURES[feature]
    env = {"BENCHMARK_SIZE": str(size), "BENCHMARK_MODEL": model.url}
    env |= dict.fromkeys(("ANTHROPIC_API_KEY", "SERVICE_KEY"), "made-up-for-the-benchmark")
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(Path(__file__).parent / "tasks/features", Path(scratch, "task"))
        if feature == "regrade":
            timed([*PYTEST, f"test_features.py::{test}"], folder, env)
        cost = timed([*front, f"test_features.py::{test}", *options], folder, env)
        summary = json.loads(max(folder.glob(".reeval/runs/*.json")).read_text())["summary"]
    if summary["pass"] + summary["fail"] != size:
        sys.exit(f"{feature} did not score {size} attempts: {summary}")
    return cost.seconds


def main():
    with ScriptedModel(score=1) as model:
        seconds(FRONTS["-n 2"], "plain", 2, model)  # Fills the caches of bytecode and of files.
        heading("Feature", *(f"{name}, {size}" for size in SIZES for name in FRONTS))
        for feature in sys.argv[1:] or FEATURES:
            times = (seconds(f, feature, size, model) for size in SIZES for f in FRONTS.values())
            row(feature, *(f"{time:.2f} s" for time in times))


if __name__ == "__main__":
    main()
