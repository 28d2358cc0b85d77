"""Building a Dockerfile with the engine's own builder."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from docker import APIClient, auth
from docker.errors import APIError

from pytest_reeval.common.text import clip
from pytest_reeval.sandbox.docker.images.build_container import (
    NETWORK,
    commit,
    container,
    inspect,
    workbench,
)
from pytest_reeval.sandbox.docker.images.context import archive
from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile
from pytest_reeval.sandbox.docker.images.failures import StepFailed
from pytest_reeval.sandbox.docker.images.host_settings import FOLDER
from pytest_reeval.sandbox.docker.images.job import CHUNK_SIZE, ImageJob
from pytest_reeval.sandbox.docker.images.streams import events, long_call

_NAME_IN_CONTEXT = ".reeval-dockerfile"
_DRAFT_LABEL = "pytest-reeval.draft"
_STEP = re.compile(r"step \d+/\d+ ?: (.*)", re.IGNORECASE)
_CHATTER = (" --->", "Removing intermediate container")


@dataclass(frozen=True)
class Builder:
    client: APIClient
    dockerfile: Dockerfile
    arguments: Mapping[str, str]
    tag: str

    def build(self, job: ImageJob) -> None:
        if not job.settings.variables:
            self._send(job, self.tag)
            return
        # The builder records every file and variable but the proxies. So the host's settings are
        # lent to a draft, and the image is a copy of the draft's files without its history.
        with self._temporary("loan") as loan, self._temporary("draft") as draft:
            with archive(job.settings.files) as tar:
                self.client.import_image_from_data(tar, loan)
            # By id, since Podman would look for the name in a registry.
            loan_id = inspect(self.client, loan)["Id"]
            borrowing = (
                f"LABEL {_DRAFT_LABEL}={draft}\n"
                f"ARG {' '.join(job.settings.variables)}\n"
                f"COPY --from={loan_id} {FOLDER} {FOLDER}\n"
            )
            self._send(job, draft, borrowing)
            self._flatten(job, draft)

    def _send(self, job: ImageJob, tag: str, preamble: str = "") -> None:
        text = self.dockerfile.with_each_stage_starting(preamble)
        # The engine drops what this names after reading it, so that `COPY .` does not copy it.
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
            "networkmode": NETWORK,
            "forcerm": "1",
        }
        try:
            with (
                archive(texts, self.dockerfile.context) as tar,
                long_call(self.client, "/build", headers=headers, params=params, data=tar) as reply,
            ):
                problem = _watch(job, events(reply))
        except APIError as error:
            problem = str(error.explanation)
        if problem:
            raise StepFailed(_renumber(problem, text, preamble), "Fix the Dockerfile.")

    def _flatten(self, job: ImageJob, draft: str) -> None:
        config = inspect(self.client, draft)["Config"]
        labels = {key: value for key, value in config["Labels"].items() if key != _DRAFT_LABEL}
        with self._temporary("files") as bare:
            with workbench(self.client, draft, job) as bench:
                bench.remove_traces()
                files = job.follow(self.client.export(bench.container, chunk_size=CHUNK_SIZE))
                self.client.import_image_from_stream(files, bare)
            with container(self.client, bare, config["Env"], labels) as copy:
                commit(self.client, copy, self.tag)

    @contextmanager
    def _temporary(self, purpose: str) -> Iterator[str]:
        """A name that is removed afterwards, with the unfinished stages that it labels."""
        name = f"{self.tag}-{purpose}".replace(":", "-")  # Podman imports under no tag but latest.
        try:
            yield name
        finally:
            stages = {"label": f"{_DRAFT_LABEL}={name}", "dangling": True}
            for image in [name, *self.client.images(quiet=True, filters=stages)]:
                with suppress(APIError):  # The build failed before there was one.
                    self.client.remove_image(image, force=True)


def _watch(job: ImageJob, progress: Iterable[dict[str, Any]]) -> str | None:
    """Log a build to its end, and return what went wrong."""
    where, problem = "", None
    for event in job.follow(progress):
        output = event.get("stream", "")
        if "error" in event:
            problem = f"{where}{event['error']}"
        elif step := _STEP.match(output):
            where = f"`{clip(step[1], 200)}`: "
            job.begin(step[1])
        elif not output.startswith(_CHATTER):
            job.write(output.encode(errors="replace"))
    return problem


def _renumber(message: str, text: str, preamble: str) -> str:
    """Count the lines of a message about `text` as the user does, without the preambles."""

    def renumber(number: re.Match[str]) -> str:
        above = "".join(text.splitlines(keepends=True)[: int(number[0])])
        return str(int(number[0]) - above.count(preamble) * preamble.count("\n"))

    return re.sub(r"(?:(?<=error line )|(?<=error on line ))\d+", renumber, message.strip())
