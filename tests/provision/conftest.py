import os
import subprocess
import threading
from http.server import ThreadingHTTPServer
from typing import get_args

import pytest

from pytest_reeval.egress.meter import Meter
from pytest_reeval.provision.recipe import Recipe
from pytest_reeval.provision.site import Site
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.spec.egress import Egress
from pytest_reeval.spec.environment import Environment
from pytest_reeval.spec.layout import Layout, PluginPart, Transport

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
async def open_site(recipe, host, snapshots):
    """Check a recipe and open a site from it, as a run does."""
    sites, kept = [], []

    async def open_site(*args, log=None, **fields):
        made = recipe(*args, **fields)
        made.check()

        async def keep(image):
            snapshots.append(image)
            kept.append((made.backend, image))

        site = await Site.open(
            made,
            host,
            meter=Meter(),
            trace=lambda phase, message, raw=None: None,
            log=([] if log is None else log).append,
            keep=keep,
        )
        sites.append(site)
        return site

    yield open_site
    for site in sites:
        await site.close()
    for backend, image in kept:
        await backend.discard(image)


@pytest.fixture
def sh():
    """What a command prints when the agent runs it. It must succeed."""

    async def sh(site, command):
        done = await site.sandbox.exec(command, env=site.agent_env)
        assert done.exit_code == 0, done.stderr
        return done.stdout.decode().strip()

    return sh


@pytest.fixture
def ls(sh):
    async def ls(site, folder="."):
        found = await sh(site, f"cd {folder} && find . ! -type d")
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
def run_git():
    def run_git(repo, *arguments):
        settings = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(
            ["git", *settings, *arguments], cwd=repo, env=env, text=True
        ).strip()

    return run_git


@pytest.fixture
def commit(folder, tmp_path, run_git):
    """Commit files to the repository `name`, which is made if need be, and give the SHA."""

    def commit(name, files):
        repo = folder(name, files)
        run_git(repo, "init", "--quiet", "--initial-branch=main")
        run_git(repo, "add", "--all", "--force")
        run_git(repo, "commit", "--quiet", "--message=change")
        return run_git(repo, "rev-parse", "HEAD")

    return commit


@pytest.fixture
def http_server():
    """Serve a handler class on loopback, and give its port."""
    servers = []

    def http_server(handler, tls=None):
        handler.log_message = lambda *_: None
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server.server_port

    yield http_server
    for server in servers:
        server.shutdown()
        server.server_close()
