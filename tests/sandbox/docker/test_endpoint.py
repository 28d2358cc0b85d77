"""With contexts that the docker command itself has written."""

import os
import shutil
import subprocess

import pytest

from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.docker.endpoint import find


@pytest.fixture
def docker(require, tmp_path, monkeypatch):
    """Runs the command, with a configuration that starts empty."""
    require(shutil.which("docker"), "needs the docker command")
    for variable in [variable for variable in os.environ if variable.startswith("DOCKER_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "a config"))

    def docker(line):
        command = ["docker", *line.split()]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    return docker


def test_the_engine_is_the_one_that_the_command_would_use(docker, tmp_path, monkeypatch):
    def address():
        theirs = docker("context inspect --format {{.Endpoints.docker.Host}}")
        assert find(None).address == theirs
        return theirs.rpartition("/")[2]

    for name in ("desktop-linux", "colima"):
        docker(f"context create {name} --description a --docker host=unix://{tmp_path}/{name}")
    assert address() == "docker.sock"
    monkeypatch.setenv("DOCKER_CONTEXT", "colima")
    assert address() == "colima"
    monkeypatch.delenv("DOCKER_CONTEXT")
    docker("context use desktop-linux")
    assert address() == "desktop-linux"
    monkeypatch.setenv("DOCKER_CONTEXT", "colima")
    assert address() == "colima"
    monkeypatch.delenv("DOCKER_CONTEXT")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/variable")
    assert address() == "variable"
    assert find("colima").address.endswith("colima")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", None),
        (",ca=cert.pem", (True, True, False)),
        (",ca=cert.pem,cert=cert.pem,key=key.pem", (True, True, True)),
        (",cert=cert.pem,key=key.pem,skip-tls-verify=true", (False, False, True)),
    ],
)
def test_a_context_has_tls_settings_of_its_own(docker, tmp_path, monkeypatch, options, expected):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=engine"
    command = ["openssl", *make.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    docker(f"context create far --docker host=tcp://127.0.0.1:1{options}")
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")

    tls = find("far").tls

    assert (tls and (tls.verify, bool(tls.ca_cert), bool(tls.cert))) == expected


async def test_a_sandbox_starts_in_a_context(tcp_engine, docker, start):
    docker(f"context create spare --docker host={tcp_engine.address}")
    sandbox = await start(Docker(image="reeval-test-plain", host="spare"))
    assert (await sandbox.exec("true")).exit_code == 0
    assert len(docker("--context spare ps --quiet").split()) == 1
