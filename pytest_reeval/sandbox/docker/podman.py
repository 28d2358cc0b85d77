"""The Docker sandbox, on Podman's Docker-compatible API."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.docker.engine import connect

if TYPE_CHECKING:
    from docker import APIClient

_START = (
    "Start it with `systemctl --user start podman.socket` (on macOS, `podman machine start`), "
    "or set CONTAINER_HOST to its address."
)


class Podman(Docker):
    """Run each attempt in a Podman container with no privileges and no direct network.

    Podman's API service must be running. Give at most one of `image`, `from_` and `dockerfile`.
    With none of them, the image is built on node:22-bookworm-slim.

    Args:
        image: An image to use as it is. It is never pulled or built on, so it needs sh, git,
            python3 and the agent's CLI.
        from_: A Debian or Ubuntu image to build on. It is pulled if the engine lacks it.
        dockerfile: The path of a Dockerfile to build, relative to the file that declares it.
        install: Shell commands that run as root, with the network, when the image is built.
            They cannot be combined with `image` or `dockerfile`.
        memory: The memory limit, such as "512m" or "4g". The minimum is "64m".
        cpus: How many CPUs the container may use. It is capped to what the engine has.
        pids: The limit on processes and threads together. The minimum is 32.
        host: The address of Podman's API service. Attempts are spread over a list of them. The
            default is CONTAINER_HOST, or else this user's own socket.
        id: The sandbox's name in output. The default is its kind.
        kind: The name that selects this sandbox in a config. Leave it at "podman".

    Example:
        ```python
        from pytest_reeval import Environment, podman

        rootless = Environment("rootless", sandbox=podman(memory="2g"))
        ```
    """

    kind: str = "podman"

    def client(self) -> APIClient:
        address = self.address or os.environ.get("CONTAINER_HOST") or _local_socket()
        return connect(address, engine="Podman", start=_START)


def _local_socket() -> str:
    """This user's own: root's service would run sandboxes with more rights than they have."""
    uid = os.getuid()
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}"
    sockets = [
        Path(runtime if uid else "/run", "podman/podman.sock"),
        # A machine's, as Podman 5 and Podman 4 name it.
        *sorted(Path(tempfile.gettempdir()).glob("podman/*-api.sock")),
        Path.home() / ".local/share/containers/podman/machine/podman.sock",
    ]
    for path in sockets:
        if os.path.exists(path) and path.stat().st_uid == uid:
            return f"unix://{path}"
    if shutil.which("podman"):
        message = f"Podman's API service is not running: there is no {sockets[0]}. {_START}"
    else:
        message = "Podman is not installed. Install Podman 4 or later, or use docker()."
    raise ReevalError(Code.ENGINE_UNAVAILABLE, message)
