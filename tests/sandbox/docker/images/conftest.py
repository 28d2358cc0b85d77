import asyncio
import contextlib
import http.server
import os
import uuid

import pytest
from docker.errors import APIError

from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.docker.images import job
from pytest_reeval.sandbox.docker.images.stack import ImageStack

NO_OPTIONS = {"image": None, "from_": None, "dockerfile": None, "install": (), "layers": ()}


@pytest.fixture(scope="session")
def default_image(docker_engine, tmp_path_factory):
    root = tmp_path_factory.mktemp("default-image")
    host = Host(root=root, variables=dict(os.environ), say=print, once=None)
    return asyncio.run(ImageStack(docker_engine, "", host).prepare(**NO_OPTIONS))


@pytest.fixture
def prepare(docker_engine, default_image, host, monkeypatch):
    """`ImageStack.prepare` with defaults and quick retries. Its images are removed afterwards."""
    monkeypatch.setattr(job, "RETRY_DELAYS_SECONDS", (0.01, 0.01))
    yield lambda **options: ImageStack(docker_engine, "", host).prepare(**NO_OPTIONS | options)
    logs = sorted(host.cache.glob("images/*.log"), key=lambda log: -log.stat().st_mtime_ns)
    for log in logs:
        with contextlib.suppress(APIError):
            docker_engine.remove_image(f"pytest-reeval:{log.stem}")


@pytest.fixture
def plain_host(host, tmp_path):
    """Makes `host` one without proxies, CAs or mirrors."""
    host.variables.clear()
    host.variables.update(HOME=str(tmp_path / "home"), PIP_CONFIG_FILE=os.devnull)


@pytest.fixture
def unique():
    """A word that makes a layer this test's own."""
    return uuid.uuid4().hex


@pytest.fixture
def sh(docker_engine):
    """Run a command in an image, as the agent's user and offline, and return what it prints."""

    def sh(image, command, user="reeval"):
        created = docker_engine.create_container(
            image, ["sh", "-ec", command], user=user, network_disabled=True
        )
        try:
            docker_engine.start(created)
            status = docker_engine.wait(created)["StatusCode"]
            output = docker_engine.logs(created).decode()
        finally:
            docker_engine.remove_container(created, force=True)
        assert status == 0, output
        return output.strip()

    return sh


@pytest.fixture
def serve(http_server):
    """Start a server on loopback that answers with `respond(request) -> (status, body)`."""

    def serve(respond, tls=None, content_type="application/json"):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                status, body = respond(self)
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        return f"127.0.0.1:{http_server(Handler, tls).server_port}"

    return serve
