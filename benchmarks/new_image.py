"""Time the first attempt on an image that was never used, beside a later one.

    .ci/with-engine python benchmarks/new_image.py

Each is a whole pytest process, in which the real Claude Code does one attempt of W5. The engine
already has the volumes, which are filled once whatever the image.
"""

import statistics
import uuid

from measuring import heading, row
from tools.reeval import Reeval
from workloads import Workload, measure

from pytest_reeval import docker

ROUNDS = 3


def attempt(image):
    return measure(Reeval(), Workload("W5", image=image, has_agent=True)).seconds


def first_and_later(client, base):
    container = client.create_container(base, ["true"], labels={"new": uuid.uuid4().hex})
    image = client.commit(container)["Id"]
    client.remove_container(container)
    try:
        return attempt(image), attempt(image)
    finally:
        client.remove_image(image, noprune=True)


def main():
    client = docker().client()
    attempt("reeval-test-busybox")
    heading("Image", "First", "Later", "More")
    for base in ("reeval-test-plain", "reeval-test-musl", "reeval-test-busybox"):
        pairs = [first_and_later(client, base) for _ in range(ROUNDS)]
        first, later = map(statistics.median, zip(*pairs, strict=True))
        row(base, *(f"{seconds:.2f} s" for seconds in (first, later, first - later)))


if __name__ == "__main__":
    main()
