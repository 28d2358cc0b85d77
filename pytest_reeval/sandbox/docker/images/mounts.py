"""Chooses the read-only volumes that an image needs, and fills those that the engine lacks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from docker import APIClient

from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.docker import cleanup, volumes
from pytest_reeval.sandbox.docker.images import DEFAULT_BASE, DEFAULT_PATH, slug, tag_for
from pytest_reeval.sandbox.docker.images.build_container import BuildContainer
from pytest_reeval.sandbox.docker.images.job import ImageJob
from pytest_reeval.sandbox.docker.images.probe import passing
from pytest_reeval.sandbox.supervisor.constants import RUNTIME
from pytest_reeval.spec.backend import PackageLayer

_SUPERVISOR_NEEDS = (
    "command -v git",
    "python3 -I -c 'import ctypes, sys; sys.exit(sys.version_info < (3, 8))'",
)
_AGENTS_NEED = "command -v bash"


@dataclass(frozen=True)
class VolumeMounts:
    client: APIClient
    engine: str
    host: Host
    cancelled: threading.Event

    default_image: Callable[[], str]
    """Returns the id of the image in which volumes are filled, and builds it if it is missing."""

    def lacked_by(
        self, image: str, packages: Sequence[PackageLayer]
    ) -> tuple[list[PackageLayer], bool]:
        """Return the packages that an image lacks, and whether it needs no volume at all."""
        agents = [_AGENTS_NEED, *(package.test for package in packages)] if packages else []
        tests = [*_SUPERVISOR_NEEDS, *agents]
        has = passing(self.client, image, tests, self.host)
        return [each for each in packages if each.test not in has], has == set(tests)

    def ensure(self, packages: Sequence[PackageLayer]) -> dict[str, str]:
        """Return the folder of the runtime's volume and of each package's, by the volume's name."""
        script = _script("runtime.sh")

        def fill(container: BuildContainer) -> None:
            container.run(script, called="copying its programs", fix="Use a current base image.")

        runtime = {self._volume("the runtime", [script], RUNTIME, {}, fill): RUNTIME}
        return runtime | {self._package(each, runtime): each.folder for each in packages}

    def _package(self, package: PackageLayer, runtime: Mapping[str, str]) -> str:
        launchers, folder = _script("launchers.sh"), package.folder
        variables = {"NPM_CONFIG_PREFIX": folder, "LAUNCHER_LINE": ""}
        if name := package.cache_variable:
            variables[name] = f"{folder}/cache"
            variables["LAUNCHER_LINE"] = f"export {name}={variables[name]}"

        def fill(container: BuildContainer) -> None:
            fix = f"Check how {package.title} is declared."
            # A virtual environment must be made by the Python that every sandbox has.
            path = f"{RUNTIME}/bin:{DEFAULT_PATH}:{folder}/bin"
            for command in package.run:
                container.run(command, fix=fix, env={**variables, "PATH": path})
            container.run(launchers, called="linking its commands", fix=fix, env=variables)

        inputs = [package.run, variables, launchers]
        return self._volume(package.title, inputs, folder, runtime, fill)

    def _volume(
        self,
        title: str,
        inputs: object,
        folder: str,
        others: Mapping[str, str],
        fill: Callable[[BuildContainer], None],
    ) -> str:
        """Return the name of the volume that `fill` makes at `folder`, with `others` mounted."""
        key = tag_for(title, inputs, DEFAULT_BASE).replace(":", "-")
        if name := volumes.find(self.client, key):
            return name
        image, made = self.default_image(), []

        def make(job: ImageJob) -> None:
            owner = {cleanup.OWNER_LABEL: cleanup.owner(os.getpid())}
            with volumes.filling(self.client, key, owner) as name:
                binds = [f"{name}:{folder}", *(f"{n}:{at}:ro" for n, at in others.items())]
                with BuildContainer.open(self.client, image, job, binds=binds) as container:
                    fill(container)
            made.append(name)

        job = ImageJob(
            f"installing {title}", slug(f"{key} {self.engine}"), self.host, self.cancelled
        )
        with job.locked():
            if name := volumes.find(self.client, key):
                return name
            job.run(make)
        return made[0]


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
