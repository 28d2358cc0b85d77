"""Finding the Docker engine as the docker command does, and saying why it cannot be used."""

from __future__ import annotations

import os
import shutil
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_reeval.spec.errors import Code, ReevalError

if TYPE_CHECKING:
    from docker import APIClient

MAX_IDLE_CONNECTIONS = 256
PING_TIMEOUT = 20
# Creating, committing and removing queue up in an engine that runs hundreds of containers.
CALL_TIMEOUT = 600

_DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
_clients: dict[str | None, APIClient] = {}
_lock = threading.Lock()


def connect(
    host: str | None, *, engine: str = "Docker", start: str = "Start Docker and try again."
) -> APIClient:
    """The client of the engine at `host`, or else at DOCKER_HOST or in the current context.

    Errors call it `engine`, and tell how to `start` it.
    """
    host = host or os.environ.get("DOCKER_HOST") or None
    with _lock:
        if host not in _clients:
            _clients[host] = _open(host, engine, start)
        return _clients[host]


def _open(host: str | None, engine: str, start: str) -> APIClient:
    from docker.constants import MINIMUM_DOCKER_API_VERSION
    from docker.errors import DockerException

    address = host or "its current context"
    try:
        address, tls = _endpoint(host)
        if address.startswith(("ssh:", "npipe:")):
            raise _unavailable(
                f"sandboxes need an engine at a unix:// or tcp:// address, not {address}. Over "
                "SSH, forward its socket (ssh -NL /tmp/docker.sock:/var/run/docker.sock HOST)."
            )
        if address.startswith("unix:///"):
            # The SDK leaks a socket that fails to connect, which is an error under `-W error`.
            with socket.socket(socket.AF_UNIX) as trial:
                trial.settimeout(PING_TIMEOUT)
                trial.connect(address.removeprefix("unix://"))
        # A ping tells the API's version and the OS. /version does too, but it starts processes.
        with _client(address, tls, MINIMUM_DOCKER_API_VERSION) as probe:
            ping = probe.get(f"{probe.base_url}/_ping", timeout=PING_TIMEOUT)
    except OSError as error:
        raise _unreachable(address, error, engine, start) from None
    except (DockerException, ValueError) as error:
        raise _unavailable(
            f"cannot use {engine} at {address} ({error}). "
            "Check the sandbox's host, DOCKER_HOST and DOCKER_CERT_PATH."
        ) from None
    if not ping.ok or "Api-Version" not in ping.headers:
        raise _unavailable(
            f"{address} does not answer as a working {engine} engine (HTTP {ping.status_code}). "
            "Check the address, or restart it."
        )
    if ping.headers.get("OSType") == "windows":
        raise _unavailable(
            "Docker is running Windows containers, but sandboxes are Linux containers. "
            "Switch Docker Desktop to Linux containers."
        )
    return _client(address, tls, ping.headers["Api-Version"])


def _endpoint(host: str | None) -> tuple[str, Any]:
    """The engine's address, and its TLS settings if it has any."""
    from docker.context import ContextAPI
    from docker.utils import kwargs_from_env

    if host:
        return host, None if host.startswith("unix:") else kwargs_from_env().get("tls")
    name = os.environ.get("DOCKER_CONTEXT")
    try:
        context = ContextAPI.get_context(name)
    except Exception as error:  # The SDK raises a bare Exception for a damaged context.
        raise ValueError(error) from None
    if context is None:
        raise _unavailable(
            f"the Docker context {name or 'in use'} does not exist. "
            "Choose one from `docker context ls`."
        )
    if context.name == "default" or not context.Host:
        return _DEFAULT_ADDRESS, None
    return context.Host, context.TLSConfig


def _client(address: str, tls: Any, version: str) -> APIClient:
    from docker import APIClient
    from docker.transport.unixconn import UnixHTTPAdapter

    client = APIClient(
        address,
        version=version,
        tls=tls or False,
        timeout=CALL_TIMEOUT,
        max_pool_size=MAX_IDLE_CONNECTIONS,
    )
    # Or else HTTP_PROXY and REQUESTS_CA_BUNDLE would apply to the engine, and be read every call.
    client.trust_env = False
    adapter = client.get_adapter(client.base_url)
    if isinstance(adapter, UnixHTTPAdapter):
        # The SDK keeps a pool for each URL, and closes one that is in use when there are many.
        pool = adapter.get_connection(client.base_url)
        adapter.get_connection = lambda url, proxies=None: pool  # type: ignore[method-assign]
    return client


def _unreachable(address: str, error: OSError, engine: str, start: str) -> ReevalError:
    *_, cause = _causes(error)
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
    if address == _DEFAULT_ADDRESS and not shutil.which("docker"):
        return _unavailable(
            "Docker is not installed: there is no engine and no docker command. "
            "Install Docker Engine or Docker Desktop, or set DOCKER_HOST."
        )
    return _unavailable(f"{engine} is not running at {address}. {start}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _unavailable(message: str) -> ReevalError:
    return ReevalError(Code.ENGINE_UNAVAILABLE, message)
