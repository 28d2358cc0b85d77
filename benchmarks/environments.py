"""What sharing setup saves, and what a big workspace costs, through pytest and Docker.

python benchmarks/environments.py
"""

import statistics
import subprocess
import tempfile
from pathlib import Path

from measuring import PYTEST, timed

FILES = 20_000

CONFIG = "harness: {kind: fake, files: {changed.txt: by the agent}}\n"
EVALS = """
import time
import pytest
from pytest_reeval import Environment, directory, git

@pytest.mark.reeval(environment=Environment("slow", setup="sleep 10"))
async def test_setup(c):
    assert (await c.send("Go.")).changed("changed.txt")

@pytest.mark.reeval(environment=Environment("big", workspace=git("big")))
async def test_big(c):
    started = time.perf_counter()
    assert (await c.send("Go.")).changed("changed.txt")
    with open("turns.txt", "a") as times:
        print(time.perf_counter() - started, file=times)

@pytest.mark.reeval(environment=Environment("folder", files=directory("big")))
async def test_folder(c):
    assert await c.has_file("src/0/0/0.py")
"""


def make_repository(folder: Path) -> None:
    for n in range(FILES):
        path = folder / f"src/{n // 1000}/{n // 20}/{n}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {n}\n" * 50)
    settings = ["-c", "user.name=benchmark", "-c", "user.email=b@example.com", "-c", "gc.auto=0"]
    for command in ("init --initial-branch=main", "add --all", "commit --message=files"):
        git = ["git", *settings, *command.split()]
        subprocess.run(git, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def seconds(project: Path, name: str, runs: int, concurrency: int) -> float:
    options = [f"--reeval-runs={runs}", f"--reeval-concurrency={concurrency}"]
    return timed([*PYTEST, f"test_it.py::{name}", *options], project).seconds


def cached_kilobytes(project: Path) -> float:
    """Return the size of the cache after a run on the folder."""
    seconds(project, "test_folder", 1, 1)
    return sum(path.stat().st_size for path in project.glob(".reeval/cache/contents/*")) / 1000


def report(title: str, figure: float, unit: str = "s") -> None:
    print(f"{title:56}{figure:7.2f} {unit}")


def main(project: Path) -> None:
    (project / "reeval.yaml").write_text(CONFIG)
    (project / "test_it.py").write_text(EVALS)
    seconds(project, "test_setup", 1, 4)  # Builds the image, if need be.
    one, twenty = (seconds(project, "test_setup", runs, 4) for runs in (1, 20))
    report("10 s of setup, one attempt", one)
    report("10 s of setup, 20 attempts at concurrency 4", twenty)
    report("20 attempts against one", twenty / one, "times")

    make_repository(project / "big")
    report(f"{FILES:,} files, one attempt", seconds(project, "test_big", 1, 1))
    report(f"{FILES:,} files, ten attempts in turn", seconds(project, "test_big", 10, 1))
    turn = statistics.median(map(float, (project / "turns.txt").read_text().split()))
    report(f"{FILES:,} files, a turn that changes one, with its diff", turn)

    before = cached_kilobytes(project)
    (project / "big/src/0/0/0.py").write_text("edited")
    growth = cached_kilobytes(project) - before
    report(f"{FILES:,} files in a directory(), cached after an edit", growth, "kB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
