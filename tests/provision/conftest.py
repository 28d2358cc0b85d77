from typing import get_args

import pytest

from pytest_reeval.models.meter import Meter
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.provision.recipe import Recipe
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.spec.egress import Egress
from pytest_reeval.spec.environment import Environment
from pytest_reeval.spec.layout import Layout, PluginPart, Transport

from ..support import commit_all, git

LAYOUT = {
    "rules": "AGENTS.md",
    "home_skills": "~/.agents/skills",
    "workspace_skills": ".agents/skills",
    "transports": frozenset(get_args(Transport)),
    "plugin_parts": frozenset(get_args(PluginPart)),
}


@pytest.fixture
def in_docker(docker_engine):
    return Docker(image="reeval-test-plain")


@pytest.fixture(params=["fake", pytest.param("docker", marks=pytest.mark.docker)])
def backend(request):
    return FakeSandbox() if request.param == "fake" else request.getfixturevalue("in_docker")


@pytest.fixture
def recipe():
    """A recipe for an environment or its fields, with `layout` laid over a generous one."""

    def recipe(environment=None, *, layout=(), eval_files=(), **fields):
        environment = environment or Environment("e", **fields)
        return Recipe(
            environment=environment,
            backend=environment.sandbox or FakeSandbox(),
            layout=Layout(**LAYOUT | dict(layout)),
            harness_name="agent",
            harness_layers=(),
            routes=(),
            env={},
            egress=environment.egress or Egress(),
            eval_files=tuple(eval_files),
        )

    return recipe


@pytest.fixture
def snapshots():
    return []


@pytest.fixture
async def open_sandbox(recipe, host, snapshots):
    """Check a recipe and open a sandbox from it, as a run does."""
    sandboxes, kept = [], []

    async def open_sandbox(*args, log=None, **fields):
        made = recipe(*args, **fields)
        made.check()

        async def keep(image):
            snapshots.append(image)
            kept.append((made.backend, image))

        ready = await ReadySandbox.open(
            made,
            host,
            meter=Meter(),
            trace=lambda phase, message, raw=None: None,
            log=([] if log is None else log).append,
            keep=keep,
        )
        sandboxes.append(ready)
        return ready

    yield open_sandbox
    for ready in sandboxes:
        await ready.close()
    for backend, image in kept:
        await backend.discard(image)


@pytest.fixture
def sh():
    """What a command prints when the agent runs it. It must succeed."""

    async def sh(ready, command):
        done = await ready.sandbox.exec(command, env=ready.agent_env)
        assert done.exit_code == 0, done.stderr
        return done.stdout.decode().strip()

    return sh


@pytest.fixture
def ls(sh):
    async def ls(ready, folder="."):
        found = await sh(ready, f"cd {folder} && find . ! -type d")
        return sorted(line.removeprefix("./") for line in found.splitlines())

    return ls


@pytest.fixture
def folder(tmp_path):
    def folder(name, files):
        for path, content in files.items():
            file = tmp_path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return folder


@pytest.fixture
def commit(folder):
    """Commit files to the repository `name`, which is made if need be, and give the SHA."""

    def commit(name, files):
        repo = folder(name, files)
        git("init", "--quiet", "--initial-branch=main", cwd=repo)
        git("add", "--all", "--force", cwd=repo)
        return commit_all(repo)

    return commit
