import hashlib
import http.server
import json
import os
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import endpoint
from pytest_reeval.sandbox.docker import engine as engines
from pytest_reeval.sandbox.docker.engine import connect


@pytest.fixture
def folder(monkeypatch):
    """An empty Docker configuration, in a folder whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        for variable in [variable for variable in os.environ if variable.startswith("DOCKER_")]:
            monkeypatch.delenv(variable)
        monkeypatch.setenv("DOCKER_CONFIG", name)
        monkeypatch.setattr(engines, "_clients", {})
        monkeypatch.setattr(endpoint, "DEFAULT_ADDRESS", f"unix://{name}/default.sock")
        Path(name, "config.json").write_text("{}")
        yield Path(name)
        for client in engines._clients.values():
            client.close()


@pytest.fixture
def engine(folder):
    """A server that answers pings with its `headers`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200)
            for header in server.headers.items():
                self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    with socketserver.UnixStreamServer(str(folder / "engine.sock"), Handler) as server:
        server.address = f"unix://{folder}/engine.sock"
        server.headers = {"Api-Version": "1.52", "Ostype": "linux"}
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def refusal(host=None):
    with pytest.raises(ReevalError) as raised:
        connect(host)
    assert raised.value.code is Code.ENGINE_UNAVAILABLE
    assert "\n" not in raised.value.message
    return raised.value.message


def add_context(folder, name, address):
    meta = folder / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest() / "meta.json"
    meta.parent.mkdir(parents=True)
    endpoints = {"docker": {"Host": address}}
    meta.write_text(json.dumps({"Name": name, "Metadata": {}, "Endpoints": endpoints}))
    return meta


def test_many_threads_share_one_client_and_one_ping(engine):
    with ThreadPoolExecutor(8) as pool:
        (client,) = set(pool.map(connect, [engine.address] * 8))
    assert client.api_version == "1.52"
    assert engine.asked == ["/_ping"]


def test_the_argument_wins_over_the_variable_and_that_over_the_context(engine, folder, monkeypatch):
    add_context(folder, "desktop", f"unix://{folder}/context.sock")
    (folder / "config.json").write_text('{"currentContext": "desktop"}')
    assert "context.sock" in refusal()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/variable.sock")
    assert "variable.sock" in refusal()
    assert connect(engine.address)


def test_a_context_is_chosen_by_its_variable(engine, folder, monkeypatch):
    monkeypatch.setenv("DOCKER_CONTEXT", "desktop")
    assert "context desktop does not exist" in refusal()
    meta = add_context(folder, "desktop", engine.address)
    whole = meta.read_text()
    meta.write_text("{")
    assert "cannot be read" in refusal()
    meta.write_text(whole)
    assert connect(None)


def test_not_installed_is_told_from_not_running(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    assert refusal().startswith("Docker is not installed")
    (folder / "docker").touch(mode=0o755)
    assert refusal().endswith("default.sock. Start Docker and try again.")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "default.sock"))
    assert refusal().endswith("default.sock. Start Docker and try again.")


def test_a_socket_that_the_user_may_not_open(engine, folder):
    connect(engine.address)  # Imports the SDK while its files can be read.
    (folder / "locked.sock").touch(mode=0)
    folder.chmod(0o755)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        assert "usermod -aG docker" in refusal(f"unix://{folder}/locked.sock")
    finally:
        os.seteuid(user)


def test_windows_containers(engine):
    engine.headers["Ostype"] = "windows"
    assert "Switch Docker Desktop to Linux containers" in refusal(engine.address)


def test_a_server_that_is_no_engine(engine):
    engine.headers = {}
    assert "does not answer as a working Docker engine" in refusal(engine.address)


@pytest.mark.parametrize("address", ["nonsense://x", "tcp://127.0.0.1:port", "tcp://127.0.0.1"])
def test_an_address_that_cannot_be(folder, address):
    assert refusal(address).startswith(f"cannot use Docker at {address}")


def test_tls_is_verified_and_presents_the_clients_certificate(folder, monkeypatch):
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=engine -keyout key.pem -out cert.pem"
    command = ["openssl", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "cert.pem")
    tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    tls.verify_mode = ssl.CERT_REQUIRED

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.request.recv(4096)
            self.wfile.write(b"HTTP/1.0 200 OK\r\nApi-Version: 1.50\r\nContent-Length: 0\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"tcp://127.0.0.1:{server.server_address[1]}"
        monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
        monkeypatch.setenv("DOCKER_CERT_PATH", str(folder))
        assert "DOCKER_CERT_PATH" in refusal(address)
        (folder / "ca.pem").write_text(Path(certifi.where()).read_text())
        assert "certificate verify failed" in refusal(address)
        (folder / "ca.pem").write_text((folder / "cert.pem").read_text())
        assert connect(address).api_version == "1.50"
        server.shutdown()


def test_hundreds_of_calls_at_once(docker_engine):
    with ThreadPoolExecutor(200) as pool:
        found = pool.map(lambda n: docker_engine.containers(filters={"id": f"x{n}"}), range(400))
        assert list(found) == [[]] * 400


def test_importing_does_not_load_the_sdk():
    modules = "pytest_reeval.sandbox.docker.engine, pytest_reeval.sandbox.docker.images"
    check = f"import sys, {modules}; sys.exit('docker' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
