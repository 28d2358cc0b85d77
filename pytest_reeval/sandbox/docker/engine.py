"""Connects to a Docker engine, or explains why it cannot be used."""

from __future__ import annotations

import os
import shutil
import threading
from collections import defaultdict
from typing import TYPE_CHECKING

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import endpoint

if TYPE_CHECKING:
    from docker import APIClient
    from requests import Response

PING_TIMEOUT_SECONDS = 15.0

_clients: dict[str | None, APIClient] = {}
_locks: defaultdict[str | None, threading.Lock] = defaultdict(threading.Lock)


def connect(
    host: str | None, *, engine: str = "Docker", start: str = "Start Docker and try again."
) -> APIClient:
    """Return the client for an address or a context, or by default for the docker command's.

    Error messages name the engine as `engine`, and give `start` as the way to start it.
    """
    key = host or os.environ.get("DOCKER_HOST") or None
    with _locks[key]:
        if key in _clients and (path := socket_path(_clients[key])) and not os.path.exists(path):
            # A connection over SSH has ended, and the next one will have another socket.
            _clients.pop(key).close()
        if key not in _clients:
            _clients[key] = _open(host, engine, start)
        return _clients[key]


def ping(client: APIClient) -> Response:
    return client.get(f"{client.base_url}/_ping", timeout=PING_TIMEOUT_SECONDS)


def socket_path(client: APIClient) -> str | None:
    return getattr(client.get_adapter(client.base_url), "socket_path", None)


def _open(host: str | None, engine: str, start: str) -> APIClient:
    from docker.constants import MINIMUM_DOCKER_API_VERSION
    from docker.errors import DockerException

    from pytest_reeval.sandbox.docker.sdk_client import new_client

    address = host or os.environ.get("DOCKER_HOST") or "its current context"
    try:
        address, tls = endpoint.find(host)
        url = _url_of(address)
        # A ping gives the API's version and the OS. Unlike /version, it starts no process.
        with new_client(url, tls, MINIMUM_DOCKER_API_VERSION) as probe:
            answer = ping(probe)
    except OSError as error:
        raise _unreachable(address, error, engine, start) from None
    except (DockerException, ValueError) as error:
        raise _unavailable(
            f"cannot use {engine} at {address} ({error}). "
            "Check the sandbox's host, DOCKER_HOST and DOCKER_CERT_PATH."
        ) from None
    if not answer.ok or "Api-Version" not in answer.headers:
        raise _unavailable(
            f"{address} does not answer as a working {engine} engine (HTTP {answer.status_code}). "
            "Check the address, or restart it."
        )
    if answer.headers.get("OSType") == "windows":
        raise _unavailable(
            "Docker is running Windows containers, but sandboxes are Linux containers. "
            "Switch Docker Desktop to Linux containers."
        )
    return new_client(url, tls, answer.headers["Api-Version"])


def _url_of(address: str) -> str:
    if address.startswith("npipe:"):
        raise ValueError("it must be a unix://, tcp:// or ssh:// address")
    if address.startswith("ssh:"):
        from pytest_reeval.sandbox.docker.ssh import forward

        return f"unix://{forward(address)}"
    return address


def _unreachable(address: str, error: OSError, engine: str, start: str) -> ReevalError:
    cause = root_cause(error)
    if address.startswith("ssh:"):
        return _unavailable(
            f"{engine} does not answer behind {address}. Check that it runs there, that this user "
            "may use its socket, and that sshd allows forwarding."
        )
    if isinstance(cause, PermissionError):
        return _unavailable(
            f"this user may not use {engine} at {address}. Join the socket's group (for Docker, "
            "`sudo usermod -aG docker $USER`) and log in again, or use a rootless engine."
        )
    if not isinstance(cause, FileNotFoundError | ConnectionRefusedError):
        return _unavailable(
            f"cannot reach {engine} at {address} ({cause}). "
            "Check the address and its TLS settings, or restart it."
        )
    if address == endpoint.DEFAULT_ADDRESS and not shutil.which("docker"):
        return _unavailable(
            "Docker is not installed: there is no engine and no docker command. "
            "Install Docker Engine or Docker Desktop, or set DOCKER_HOST."
        )
    return _unavailable(f"{engine} is not running at {address}. {start}")


def root_cause(error: BaseException) -> BaseException:
    """Return the innermost error. The SDK wraps it several times, each with a longer message."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _unavailable(message: str) -> ReevalError:
    return ReevalError(Code.ENGINE_UNAVAILABLE, message)
