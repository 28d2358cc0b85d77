"""Backends of other packages, with and without snapshots, and what a launch may ask of them."""

import os
from pathlib import Path

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.local.bubblewrap import Bubblewrap
from pytest_reeval.sandbox.sandbox import Sandbox
from pytest_reeval.spec.backend import LaunchSpec, ServiceSpec
from pytest_reeval.testing.sandbox_conformance import SandboxConformance

from . import acme_backends
from .acme_backends import AcmeDocker, AcmeNoSnapshots, AcmeSnapshots

ENTRY_POINTS = """
[pytest_reeval.sandboxes]
acme-snapshots = acme_backends:AcmeSnapshots
acme-no-snapshots = acme_backends:AcmeNoSnapshots
acme-docker = acme_backends:AcmeDocker
"""

EVAL = """
STEPS = ["od -An -N8 -tx1 /dev/urandom > stamp", "echo ${ENGINE:-none} > engine"]

@pytest.mark.reeval(runs=2, environment=Environment("e", files={"a.txt": "a"}, setup=STEPS))
async def test_e(c):
    await c.send("Greet.")
    sealed = await c.seal(keep=["greet.txt"])
    for each in (c, sealed):
        assert await each.has_file("greet.txt", "Hello") and await each.has_file("a.txt")
        done = await each.exec("echo $(cat engine stamp)")
        with open("seen", "a") as seen:
            seen.write(done.stdout)
"""

BEYOND_THE_NETWORK = {
    "user": "root",
    "folder": "/app",
    "services": (ServiceSpec("db", "postgres:17"),),
}


class TestWithSnapshots(SandboxConformance):
    @pytest.fixture
    def backend(self):
        return AcmeSnapshots()


class TestWithoutSnapshots(SandboxConformance):
    @pytest.fixture
    def backend(self):
        return AcmeNoSnapshots()


class TestDockerSubclass(SandboxConformance):
    @pytest.fixture
    def backend(self, docker_engine):
        return AcmeDocker(image="reeval-test-plain")


@pytest.fixture
def run_on(project, monkeypatch, tmp_path):
    """Run the eval, and return the line that each of its four sandboxes got from setup."""
    info = "site/acme-1.0.dist-info"
    project.write(f"{info}/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    project.write(f"{info}/entry_points.txt", ENTRY_POINTS)
    project.write("site/acme_backends.py", Path(acme_backends.__file__).read_text())
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site"), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.evals(EVAL)

    def run_on(sandbox):
        project.config(f"harness: {{kind: fake, files: {{greet.txt: Hello}}}}\nsandbox: {sandbox}")
        assert [attempt["outcome"] for attempt in project.run().attempts] == ["pass", "pass"]
        assert not list(tmp_path.glob("acme-*"))
        seen = (project.root / "seen").read_text().splitlines()
        assert len(seen) == 4
        return seen

    return run_on


def test_setup_runs_once_with_snapshots(run_on):
    assert len(set(run_on("{kind: acme-snapshots}"))) == 1


def test_setup_runs_in_every_sandbox_without_snapshots(run_on):
    assert len(set(run_on("{kind: acme-no-snapshots}"))) == 4


def test_a_subclass_of_docker_gets_its_own_config_and_snapshots(run_on, docker_engine):
    (line,) = set(run_on("{kind: acme-docker, image: reeval-test-plain}"))
    assert line.startswith("acme ")


async def test_freezing_is_refused_without_snapshots(start):
    sandbox = await start(AcmeNoSnapshots())
    with pytest.raises(ReevalError, match="acme-no-snapshots sandbox cannot take snap") as raised:
        await sandbox.freeze()
    assert raised.value.code is Code.UNSUPPORTED


@pytest.mark.parametrize("field", BEYOND_THE_NETWORK)
@pytest.mark.parametrize("backend", [Bubblewrap, FakeSandbox, AcmeSnapshots, AcmeNoSnapshots])
async def test_a_field_that_the_backend_does_not_list_is_refused(backend, field):
    spec = LaunchSpec("empty", **{field: BEYOND_THE_NETWORK[field]})
    with pytest.raises(ReevalError, match=f"cannot be launched with {field}=") as raised:
        await Sandbox.start(backend(), spec)
    assert raised.value.code is Code.UNSUPPORTED


async def test_a_listed_field_is_refused_if_only_launch_would_get_it():
    class Boastful(FakeSandbox):
        launch_fields = ("network", "services")

    with pytest.raises(ReevalError, match="cannot be launched with services="):
        await Sandbox.start(
            Boastful(), LaunchSpec("empty", services=BEYOND_THE_NETWORK["services"])
        )


async def test_a_backend_gets_every_field_that_it_lists():
    received = []

    class Capable(AcmeNoSnapshots):
        launch_fields = ("network", *BEYOND_THE_NETWORK)

        async def launch_with(self, spec):
            received.append(spec)
            return await super().launch_with(spec)

    spec = LaunchSpec("empty", network=True, **BEYOND_THE_NETWORK)
    # Its supervisor is not root, and stops rather than ignore the user.
    with pytest.raises(ReevalError, match="did not start"):
        await Sandbox.start(Capable(), spec)
    assert received == [spec]
