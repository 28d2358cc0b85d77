"""Time pytest-reeval beside a tuned Harbor, Inspect AI and evalctl that do the same work.

    .ci/with-engine python benchmarks/overhead.py [W1 W2 W3 W4 W5]

W1 to W3 run on the engine that DOCKER_HOST names, and need an image with bash, git and python3.
W5 moves to an engine of its own with no network, since Harbor gives Claude Code the engine's.
The peers are installed from PyPI on first use.
"""

import argparse
import asyncio
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import PYTEST, heading, row, timed
from tools.evalctl import Evalctl
from tools.harbor import Harbor
from tools.inspect_ai import Inspect
from tools.installing import compose_variables
from tools.reeval import Reeval
from workloads import IMAGE, MODEL, SOLUTION, Workload, measure

from pytest_reeval import claude_code, docker
from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.certificates import BUNDLE_VARIABLES, NODE_VARIABLE

PEERS = {"harbor": Harbor, "inspect": Inspect, "evalctl": Evalctl}
WORKLOADS = [
    Workload("W1"),
    Workload("W1", attempts=20, concurrency=4),
    Workload("W2", attempts=32, concurrency=32, solution=f"sleep 5; {SOLUTION}"),
    Workload("W3", commands=200),
    Workload("W4", attempts=200, concurrency=4, image=""),
    Workload("W5", attempts=20, concurrency=4, has_agent=True),
]
SHORT = 8
"""A run of fewer seconds than this is made three times, for the median."""


def typical(tool, workload):
    first = measure(tool, workload)
    if first.seconds >= SHORT or workload.commands:
        return first
    return sorted([first, measure(tool, workload), measure(tool, workload)])[1]


def warm_up(tool, workloads):
    """Fill the caches of bytecode and of files, and see that a wrong answer does not pass."""
    if workload := next(filter(tool.can_run, workloads), None):
        wrong = Workload("wrong", image=workload.image, has_agent=workload.has_agent)
        measure(tool, replace(wrong, solution="touch all.txt"), passes=0)


def show(title, workload, ours, theirs):
    def time(cost):
        return f"{cost.seconds * 1000:.1f} ms" if workload.commands else f"{cost.seconds:.2f} s"

    cells = [f"{time(cost)}, {cost.seconds / ours.seconds:.1f}x" if cost else "" for cost in theirs]
    row(title, time(ours), *cells)


def compare(workloads, peers):
    for tool in (Reeval(), *peers):
        warm_up(tool, workloads)
    print("A peer's time is followed by how many times as long as pytest-reeval it took.\n")
    heading("Workload", Reeval.name, *(peer.name for peer in peers))
    for workload in workloads:
        ours = typical(Reeval(), workload)
        theirs = [typical(peer, workload) if peer.can_run(workload) else None for peer in peers]
        size = f"{workload.attempts}, {workload.concurrency} at a time"
        show(
            f"{workload.name}: {'a command' if workload.commands else size}", workload, ours, theirs
        )
        if workload.concurrency == 4 and not workload.has_agent:
            show(
                "The same with -n 4", workload, typical(Reeval("--numprocesses"), workload), theirs
            )
        if workload.attempts >= 32:
            row("Its peak memory", *(f"{c.megabytes:.0f} MB" if c else "" for c in (ours, *theirs)))


def compare_offline(image, peers):
    """Run W5 in a network namespace that has only loopback, on a new engine there."""
    if "harbor" in peers:
        Harbor(), compose_variables()  # They are installed while there is a network.
    with tempfile.TemporaryDirectory() as folder:
        if image == IMAGE:
            # Harbor would download the CLI in each attempt, so both tools get an image that has it.
            (layer,) = claude_code(MODEL).layers()
            host = Host(root=Path(folder), variables=os.environ, say=print, once=None)
            built = asyncio.run(docker(install=layer.run).prepare([], host))
            (image,) = docker().client().inspect_image(built)["RepoTags"]
        subprocess.run(["docker", "save", f"--output={folder}/image.tar", image], check=True)
        command = [
            *("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
            Path(__file__).parents[1] / ".ci/with-engine",
            *(sys.executable, __file__, "W5", f"--image={image}", "--peers", *peers),
        ]
        # Only pytest-reeval would hand this machine's extra certificates to the agent to load.
        env = {k: v for k, v in os.environ.items() if k not in (*BUNDLE_VARIABLES, NODE_VARIABLE)}
        env["ENGINE_IMAGES"] = f"{folder}/image.tar"
        subprocess.run(command, env=env, check=True)


def added_to_an_ordinary_run(rounds=20):
    """Runs alternate, so that a change in the machine's load falls on both alike."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_ordinary.py").write_text("def test_nothing(): pass\n")
        return statistics.median(
            timed(PYTEST, folder).seconds - timed([*PYTEST, "-p", "no:reeval"], folder).seconds
            for _ in range(rounds)
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--image", default=IMAGE, help="default: %(default)s")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    options = parser.parse_args()

    workloads = [
        replace(workload, image=workload.image and options.image)
        for workload in WORKLOADS
        if workload.name in options.names or not options.names
    ]
    has_network = [name for _, name in socket.if_nameindex()] != ["lo"]
    if here := [each for each in workloads if not (each.has_agent and has_network)]:
        compare(here, [PEERS[name]() for name in options.peers])
    if here != workloads:
        compare_offline(options.image, [name for name in options.peers if name == "harbor"])
    if not options.names:
        print(f"\nAdded to a pytest run with no evals: {added_to_an_ordinary_run() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
