"""Measure how the time and memory of a run grow with its length, and time a wide one.

    .ci/with-engine python benchmarks/scale.py

The long runs are W4. In the wide one, no attempt goes on until every container is up.
"""

from measuring import heading, row
from tools.reeval import Reeval
from workloads import Workload, measure

FEW, MANY = 500, 5000
WIDE = 200


def main():
    heading("Run", "Time", "An attempt", "Peak memory")
    for title, tool in (("4 at a time", Reeval()), ("-n 4", Reeval("--numprocesses"))):
        for attempts in (FEW, MANY):
            show(title, tool, Workload("W4", attempts, concurrency=4, image=""))
    show("all in containers at once", Reeval(test="test_together"), Workload("W1", WIDE, WIDE))


def show(title, tool, workload):
    cost = measure(tool, workload)
    row(
        f"{workload.attempts:,}, {title}",
        f"{cost.seconds:.1f} s",
        f"{cost.seconds / workload.attempts * 1000:.1f} ms",
        f"{cost.megabytes:.0f} MB",
    )


if __name__ == "__main__":
    main()
