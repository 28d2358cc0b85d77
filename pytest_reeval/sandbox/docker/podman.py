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
