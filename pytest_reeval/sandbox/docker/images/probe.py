"""Finds out which programs an image has, by running shell tests in it once."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from docker import APIClient
from docker.errors import APIError

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.common.text import one_line
from pytest_reeval.sandbox.docker import cleanup
from pytest_reeval.sandbox.supervisor.users import AGENT_ID

TIMEOUT_SECONDS = 120

_END = "end"


def passing(client: APIClient, image: str, tests: Sequence[str], host: Host) -> set[str]:
    """Return the tests that pass for the agent's user. None does in an image with no shell.

    An image's id is a hash of its contents, so the answer is kept for every later run.
    """
    lines = [f"({test}) >/dev/null 2>&1 && echo {n}" for n, test in enumerate(tests)]
    script = "\n".join([*lines, f"echo {_END}"])
    cache = Path(host.variables.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = hashlib.sha256(f"{image}\n{script}".encode()).hexdigest()[:32]
    path = cache / "pytest-reeval" / "images" / name
    words: list[str] = []
    with suppress(OSError):
        words = path.read_text(encoding="ascii", errors="replace").split()
    if _END not in words:
        words = _run(client, image, script).split()
        with suppress(OSError):  # The next run then asks again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(" ".join(words), encoding="utf-8")
    return {test for n, test in enumerate(tests) if str(n) in words}


def _run(client: APIClient, image: str, script: str) -> str:
    config = {
        "Image": image,
        "Entrypoint": ["/bin/sh", "-c", script],
        "Cmd": [],
        "User": f"{AGENT_ID}:{AGENT_ID}",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "NetworkDisabled": True,
        "Labels": {cleanup.OWNER_LABEL: cleanup.owner(os.getpid())},
        "HostConfig": {
            "NetworkMode": "none",
            "LogConfig": {"Type": "json-file"},
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
        },
    }
    container = None
    try:
        container = client.create_container_from_config(config)["Id"]  # type: ignore[no-untyped-call]
        client.start(container)
        client.wait(container, timeout=TIMEOUT_SECONDS)
        output: str = client.logs(container).decode(errors="replace")
    except APIError as error:
        output = str(error.explanation)
        if "/bin/sh" in output:
            return _END
    finally:
        if container:
            with suppress(OSError):  # The clean-up of orphans removes it later.
                client.remove_container(container, v=True, force=True)
    if _END not in output.splitlines():
        message = f"the image does not start on this engine: {one_line(output) or 'its sh failed'}"
        raise ReevalError(Code.SANDBOX_FAILED, message)
    return output
