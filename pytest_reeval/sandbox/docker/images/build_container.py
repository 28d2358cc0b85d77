"""A container in which a layer is made.

Unlike a Dockerfile's, its commands can borrow variables and files that the image never records.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from docker import APIClient
from docker.errors import APIError

from pytest_reeval.common.text import one_line
from pytest_reeval.sandbox.docker.images.context import archive
from pytest_reeval.sandbox.docker.images.failures import StepFailed
from pytest_reeval.sandbox.docker.images.host_settings import REMOVE_TRACES
from pytest_reeval.sandbox.docker.images.job import ImageJob
from pytest_reeval.sandbox.docker.images.streams import long_call, output

NETWORK = "host"
"""A build reaches what the user's own package managers do: a VPN, or a proxy on loopback."""

LABEL = "pytest-reeval.image"

_UNATTENDED = {
    "DEBIAN_FRONTEND": "noninteractive",
    "NPM_CONFIG_AUDIT": "false",
    "NPM_CONFIG_FUND": "false",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}


@dataclass(frozen=True)
class BuildContainer:
    client: APIClient
    container: str
    job: ImageJob

    def put(self, tar: IO[bytes] | Iterable[bytes], folder: str = "/") -> None:
        self.client.put_archive(self.container, folder, tar)

    def run(self, command: str, *, fix: str, called: str = "", path: str = "") -> None:
        """Run a shell command as root. Errors quote it, unless it is `called` something."""
        name = called or f"`{one_line(command)}`"
        self.job.begin(called or command)
        settings = self.job.settings
        variables = {**_UNATTENDED, **settings.proxies, **settings.variables}
        if path:
            variables["PATH"] = path
        process = self.client.exec_create(
            self.container, ["/bin/sh", "-c", command], environment=variables
        )["Id"]
        with long_call(self.client, f"/exec/{process}/start", json={}) as response:
            for chunk in self.job.follow(output(response)):
                self.job.write(chunk)
        self.job.write(b"\n")
        if (code := self.client.exec_inspect(process)["ExitCode"]) != 0:
            raise StepFailed(f"{name} exited with {code}", fix)

    def remove_traces(self) -> None:
        self.run(REMOVE_TRACES, fix="Leave /bin/sh and rm in the image.")

    def commit(self, tag: str) -> None:
        self.remove_traces()
        commit(self.client, self.container, tag)


def inspect(client: APIClient, image: str) -> Any:
    return client.inspect_image(image)  # type: ignore[no-untyped-call]


def commit(client: APIClient, container: str, tag: str) -> None:
    repository, _, version = tag.partition(":")
    client.commit(container, repository, version)


@contextmanager
def container(
    client: APIClient, image: str, env: Iterable[str] = (), labels: Mapping[str, str] = {}
) -> Iterator[str]:
    """A container that is not started. An image made from it keeps `env` and `labels`."""
    created: str = client.create_container(
        image,
        entrypoint=[""],
        command=["/bin/sh"],
        user="0:0",
        stdin_open=True,
        environment=list(env),
        labels={LABEL: "", **labels},
        use_config_proxy=False,
        host_config=client.create_host_config(
            network_mode=NETWORK, auto_remove=True, cap_drop=["NET_RAW"]
        ),
    )["Id"]
    try:
        yield created
    finally:
        with suppress(APIError):  # It is gone already, or the engine is removing it.
            client.remove_container(created, force=True, v=True)


@contextmanager
def workbench(
    client: APIClient,
    image: str,
    job: ImageJob,
    env: Iterable[str] = (),
    labels: Mapping[str, str] = {},
) -> Iterator[BuildContainer]:
    with (
        container(client, image, env, labels) as created,
        # The shell waits on this stream, so the container ends even if this process is killed.
        long_call(client, f"/containers/{created}/attach?stream=1&stdin=1&stdout=1"),
    ):
        client.start(created)
        bench = BuildContainer(client, created, job)
        with archive(job.settings.files) as tar:
            bench.put(tar)
        yield bench
