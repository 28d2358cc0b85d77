"""A resume accepts other limits, and only then makes the doubtful attempts again."""

import json

import pytest

from pytest_reeval import docker
from pytest_reeval.plan.fingerprints.fingerprint import digest
from pytest_reeval.plan.fingerprints.limits import recorded_limits

DEFAULTS = {"memory": "4g", "cpus": 2, "pids": 1024}


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({}, {}),
        ({}, {"memory": "8g"}),
        ({"memory": "4g"}, {}),
        ({"memory": "300MB", "cpus": 1}, {"memory": "1g", "cpus": 1}),
        ({"memory": "512m", "cpus": 0.5, "pids": 64}, {"memory": "1.5g", "cpus": 3}),
        ({"pids": 77}, {"pids": 500}),
    ],
)
def test_the_limits_behind_a_digest(plan, then, now, is_recorded):
    def cell(**options):
        return plan({"sandbox": docker(**options)}).cells[0]

    old = cell(**then).outline([1])
    old.fingerprint = {"sandbox": digest(docker(**then))}
    old.limits = old.limits if is_recorded else {}

    assert recorded_limits(old, cell(**now)) == DEFAULTS | then
    assert recorded_limits(old, cell(**now, install="true")) is None


@pytest.mark.docker
@pytest.mark.parametrize("is_recorded", [True, False])
def test_more_memory_makes_the_doubtful_attempts_again(project, docker_engine, is_recorded):
    def configure(memory):
        project.config(f"""
            sandbox: {{kind: docker, image: reeval-test-plain, memory: {memory}}}
            harness: {{kind: fake, script: [[{{exec: "python3 -c 'b\\"x\\" * (200 << 20)'"}}]]}}
        """)

    configure("96m")
    project.evals("async def test_a(c): assert await c.send('Go.')")
    first = project.run()
    assert first.attempt["error"]["doubt"]
    if not is_recorded:
        del first.cells[0]["limits"]
        project.records()[0].write_text(json.dumps(first.record))
        assert project.resume().attempt["startedAt"] == first.attempt["startedAt"]

    configure("512m")
    result = project.resume()

    assert (result.code, result.attempt["outcome"]) == (0, "pass")
    assert "memory at 512m, not 96m" in " ".join(result.record["notes"])
