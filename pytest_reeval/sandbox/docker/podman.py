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
    """Run each attempt in a Podman container, by default with no privileges or direct network.

    Podman's API service must be running. The default `host` is CONTAINER_HOST, or else this user's
    own socket. Give at most one of `image`, `from_` and `dockerfile`.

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
    """Return this user's own socket, since root's service would give sandboxes more rights."""
    uid = os.getuid()
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}"
    sockets = [
        Path(runtime if uid else "/run", "podman/podman.sock"),
        # These are the sockets of a Podman machine, in Podman 5 and in Podman 4.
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
