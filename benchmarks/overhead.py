"""Time what pytest-reeval adds to a run, beside a tuned Harbor doing the same work.

It needs a Docker engine and an image with bash, git and python3. To get both on Debian:

    .ci/with-engine python benchmarks/overhead.py
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).parent
HARBOR = "harbor==0.26.0"
COMPOSE = "docker-compose=2.40.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-reeval"
PYTEST = [sys.executable, "-m", "pytest", "-q"]


@dataclass(frozen=True)
class Workload:
    name: str
    attempts: int = 1
    concurrency: int = 1
    sleep: int = 0
    commands: int = 0
    """If not 0, the figure is the median time of a command, and not the time of the process."""

    xdist: bool = False


WORKLOADS = [
    Workload("W1"),
    Workload("W1", attempts=20, concurrency=4),
    Workload("W1", attempts=20, concurrency=4, xdist=True),
    Workload("W2", attempts=32, concurrency=32, sleep=5),
    Workload("W3", commands=200),
]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak RSS of the largest process."""


def timed(command, folder, env):
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | env, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{output.read()}\n{command} exited with {process.returncode}")
    return Cost(seconds, usage.ru_maxrss / (1024**2 if sys.platform == "darwin" else 1024))


class Reeval:
    files = "evals"

    def run(self, workload, folder, env):
        spread = "--numprocesses" if workload.xdist else "--reeval-concurrency"
        test = "test_commands" if workload.commands else "test_join"
        options = [f"--reeval-runs={workload.attempts}", f"{spread}={workload.concurrency}"]
        return timed([*PYTEST, f"test_workloads.py::{test}", *options], folder, env)

    def passes(self, folder):
        (record,) = folder.glob(".reeval/runs/*.json")
        return json.loads(record.read_text())["summary"]["pass"]


class Harbor:
    files = "harbor"

    def __init__(self, python):
        self.venv = CACHE / HARBOR.replace("==", "-")
        self.env = {"HARBOR_TELEMETRY": "0", "PYTHONPATH": "."}
        if not (self.venv / "bin/harbor").exists():
            if not shutil.which(python):
                sys.exit(f"Harbor needs {python}. Pass --peer-python, or --no-peer.")
            print(f"Installing {HARBOR} in {self.venv}", file=sys.stderr)
            env = os.environ | {"PYENV_VERSION": "3.13"}  # Or pyenv's shim refuses to start it.
            subprocess.run([python, "-m", "venv", self.venv], env=env, check=True)
            subprocess.run([self.venv / "bin/pip", "install", "-qq", HARBOR], check=True)
        if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
            self.env["DOCKER_CONFIG"] = self._config_with_compose()

    def run(self, workload, folder, env):
        task = folder / "task/task.toml"
        task.write_text(task.read_text().replace("BENCHMARK_IMAGE", env["BENCHMARK_IMAGE"]))
        command = [
            *(self.venv / "bin/harbor", "run", "--path=task", "--quiet", "--yes"),
            "--extra-docker-compose=tuning.yaml",
            f"--agent={'timing_agent:TimingAgent' if workload.commands else 'oracle'}",
            f"--n-attempts={workload.attempts}",
            f"--n-concurrent={workload.concurrency}",
        ]
        return timed(command, folder, env | self.env)

    def passes(self, folder):
        trials = [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]
        rewards = [(trial["verifier_result"] or {}).get("rewards") for trial in trials]
        return rewards.count({"reward": 1})

    @staticmethod
    def _config_with_compose():
        prefix = CACHE / COMPOSE.replace("=", "-")
        if not (prefix / "config.json").exists():
            if not shutil.which("micromamba"):
                sys.exit("Harbor needs `docker compose`. Install it, or pass --no-peer.")
            create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge"]
            subprocess.run([*create, f"--prefix={prefix}", COMPOSE], check=True)
            config = {"cliPluginsExtraDirs": [str(prefix / "bin")]}
            (prefix / "config.json").write_text(json.dumps(config))
        return str(prefix)


def measure(tool, workload, image):
    """Run a workload in a new folder, and check in the tool's own results that it all passed."""
    env = {
        "BENCHMARK_IMAGE": image,
        "BENCHMARK_SLEEP": str(workload.sleep),
        "BENCHMARK_COMMANDS": str(workload.commands),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(HERE / tool.files, Path(scratch, tool.files))
        cost = tool.run(workload, folder, env)
        if (passes := tool.passes(folder)) != workload.attempts:
            sys.exit(f"{type(tool).__name__} passed {passes} attempts of {workload}")
        if workload.commands:
            times = json.loads((folder / "times.json").read_text())
            return replace(cost, seconds=statistics.median(times))
    return cost


def added_to_an_ordinary_run(rounds=30):
    """Runs alternate, so that a change in the machine's load falls on both alike."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_ordinary.py").write_text("def test_nothing(): pass\n")
        return statistics.median(
            timed(PYTEST, folder, {}).seconds
            - timed([*PYTEST, "-p", "no:reeval"], folder, {}).seconds
            for _ in range(rounds)
        )


def row(workload, ours, theirs):
    how = f"-n {workload.concurrency}" if workload.xdist else f"C={workload.concurrency}"
    size = "per command" if workload.commands else f"N={workload.attempts}, {how}"
    cells = [f"{workload.name}, {size}"]
    for cost in filter(None, (ours, theirs)):
        wall = f"{cost.seconds * 1000:.1f} ms" if workload.commands else f"{cost.seconds:.2f} s"
        cells += [wall, f"{cost.megabytes:.0f} MB"]
    if theirs:
        cells.append(f"{theirs.seconds / ours.seconds:.1f}x")
    return cells


def show(cells):
    print(f"| {cells[0]:<16} |", *(f"{cell:>13} |" for cell in cells[1:]), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--image", default="reeval-test-plain", help="default: %(default)s")
    parser.add_argument("--no-peer", action="store_true", help="leave Harbor out")
    parser.add_argument(
        "--peer-python", default="python3.13", help="to install Harbor with (default: %(default)s)"
    )
    options = parser.parse_args()

    # Or pytest would compile its plugins again in every run, which no user's does.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    reeval, harbor = Reeval(), None if options.no_peer else Harbor(options.peer_python)
    for tool in filter(None, (reeval, harbor)):
        measure(tool, WORKLOADS[0], options.image)  # Fills the caches of bytecode and of files.

    titles = ["Workload", "pytest-reeval", "Peak RSS"]
    titles += ["Harbor", "Peak RSS", "Faster by"] if harbor else []
    show(titles)
    show(["---"] * len(titles))
    theirs = None
    for workload in WORKLOADS:
        if harbor and not workload.xdist:  # The xdist row is compared with the run above it.
            theirs = measure(harbor, workload, options.image)
        show(row(workload, measure(reeval, workload, options.image), theirs))
    print(f"\nAdded to a pytest run with no evals: {added_to_an_ordinary_run() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
