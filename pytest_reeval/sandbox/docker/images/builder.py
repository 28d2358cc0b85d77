"""Builds a Dockerfile with the engine's own builder."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from docker import APIClient, auth
from docker.errors import APIError

from pytest_reeval.common.text import clip
from pytest_reeval.sandbox.docker.images import build_container
from pytest_reeval.sandbox.docker.images.build_container import BuildContainer, created, inspect
from pytest_reeval.sandbox.docker.images.context import archive
from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile
from pytest_reeval.sandbox.docker.images.failures import StepFailed
from pytest_reeval.sandbox.docker.images.host_settings import FOLDER
from pytest_reeval.sandbox.docker.images.job import CHUNK_BYTES, ImageJob
from pytest_reeval.sandbox.docker.sdk_client import long_call

_NAME_IN_CONTEXT = ".reeval-dockerfile"
_DRAFT_LABEL = "pytest-reeval.draft"
_STEP = re.compile(r"step \d+/\d+ ?: (.*)", re.IGNORECASE)
_NOT_LOGGED = (" --->", "Removing intermediate container")


@dataclass(frozen=True)
class DockerfileBuilder:
    client: APIClient
    dockerfile: Dockerfile
    arguments: Mapping[str, str]
    tag: str

    def build(self, job: ImageJob) -> None:
        if not job.settings.variables:
            self._send(job, self.tag)
            return
        # The builder would record the host's settings in the image's history. They go only into a
        # draft, and the image is a copy of the draft's files without that history.
        with self._temporary("settings") as settings, self._temporary("draft") as draft:
            with archive(job.settings.files) as tar:
                self.client.import_image_from_data(tar, settings)
            # The id is used because Podman would look for the name in a registry.
            settings_id = inspect(self.client, settings)["Id"]
            preamble = (
                f"LABEL {_DRAFT_LABEL}={draft}\n"
                f"ARG {' '.join(job.settings.variables)}\n"
                f"COPY --from={settings_id} {FOLDER} {FOLDER}\n"
            )
            self._send(job, draft, preamble)
            self._flatten(job, draft)

    def _send(self, job: ImageJob, tag: str, preamble: str = "") -> None:
        """Build an image named `tag`, with `preamble` added to the start of each stage."""
        text = self.dockerfile.with_each_stage_starting(preamble)
        # The engine drops the ignored files after reading them, so that `COPY .` skips them.
        texts = {_NAME_IN_CONTEXT: text, ".dockerignore": f"{_NAME_IN_CONTEXT}\n.dockerignore\n"}
        arguments = {**self.arguments, **job.settings.proxies, **job.settings.variables}
        logins = auth.load_config().get_all_credentials()  # type: ignore[no-untyped-call]
        headers = {
            "Content-Type": "application/x-tar",
            "X-Registry-Config": auth.encode_header(logins).decode(),
        }
        params = {
            "t": tag,
            "dockerfile": _NAME_IN_CONTEXT,
            "buildargs": json.dumps(arguments),
            "networkmode": build_container.NETWORK,
            "forcerm": "1",
        }
        try:
            with (
                archive(texts, self.dockerfile.context) as tar,
                long_call(self.client, "/build", headers=headers, params=params, data=tar) as reply,
            ):
                problem = _log_build(job, reply.iter_lines())
        except APIError as error:
            problem = str(error.explanation)
        if problem:
            raise StepFailed(_renumber(problem, text, preamble), "Fix the Dockerfile.")

    def _flatten(self, job: ImageJob, draft: str) -> None:
        """Make the final image from the draft's files, without the host's settings."""
        config = inspect(self.client, draft)["Config"]
        labels = {key: value for key, value in config["Labels"].items() if key != _DRAFT_LABEL}
        with self._temporary("files") as bare:
            with BuildContainer.open(self.client, draft, job) as container:
                container.remove_settings()
                files = job.follow(self.client.export(container.id, chunk_size=CHUNK_BYTES))
                self.client.import_image_from_stream(files, bare)
            with created(self.client, bare, config["Env"], labels) as copy:
                build_container.commit(self.client, copy, self.tag)

    @contextmanager
    def _temporary(self, purpose: str) -> Iterator[str]:
        """Yield an image name, and afterwards remove that image and the stages labelled with it."""
        # Podman can import an image only under the tag latest.
        name = f"{self.tag}-{purpose}".replace(":", "-")
        try:
            yield name
        finally:
            stages = {"label": f"{_DRAFT_LABEL}={name}", "dangling": True}
            for image in [name, *self.client.images(quiet=True, filters=stages)]:
                with suppress(APIError):  # The build failed before the image was made.
                    self.client.remove_image(image, force=True)


def _log_build(job: ImageJob, lines: Iterable[bytes]) -> str | None:
    """Log a build's output to its end, and return its error if it failed."""
    where, problem = "", None
    for event in job.follow(map(json.loads, filter(None, lines))):
        output = event.get("stream", "")
        if "error" in event:
            problem = f"{where}{event['error']}"
        elif step := _STEP.match(output):
            where = f"`{clip(step[1], 200)}`: "
            job.begin(step[1])
        elif not output.startswith(_NOT_LOGGED):
            job.write(output.encode(errors="replace"))
    return problem


def _renumber(message: str, text: str, preamble: str) -> str:
    """Change the line numbers in a message to those of the Dockerfile without the preambles."""

    def renumber(number: re.Match[str]) -> str:
        above = "".join(text.splitlines(keepends=True)[: int(number[0])])
        return str(int(number[0]) - above.count(preamble) * preamble.count("\n"))

    return re.sub(r"(?:(?<=error line )|(?<=error on line ))\d+", renumber, message.strip())
