"""Building a user's Dockerfile, with the engine's own builder."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from docker import APIClient, auth
from docker.errors import APIError
from docker.types.daemon import CancellableStream
from docker.utils.json_stream import json_stream

from pytest_reeval.sandbox.images.context import Context, archive
from pytest_reeval.sandbox.images.failures import StepFailed
from pytest_reeval.sandbox.images.host_settings import FOLDER
from pytest_reeval.sandbox.images.job import CHUNK_SIZE, Job, shorten
from pytest_reeval.sandbox.images.workbench import NETWORK, api_url, container, workbench
from pytest_reeval.spec.errors import Code, ReevalError

BASE_ARGUMENT = "REEVAL_BASE"

_ALWAYS_IGNORED = ("**/.reeval", ".env", ".env.local")
_NAME_IN_CONTEXT = ".reeval-dockerfile"
_STEP = re.compile(r"step \d+/\d+ ?: (.*)", re.IGNORECASE)
_FIX = "Fix the Dockerfile."


@dataclass(frozen=True)
class Dockerfile:
    text: str
    context: Context

    @classmethod
    def read(cls, path: Path) -> Dockerfile:
        try:
            text = path.read_text(encoding="utf-8-sig")
            ignored = _ignore_patterns(path)
        except UnicodeDecodeError:
            message = f"{path} or its .dockerignore is not UTF-8 text. Save it as UTF-8."
            raise ReevalError(Code.IMAGE_CONFIG, message) from None
        patterns = [*_only_what_is_copied(text, path.parent), *_ALWAYS_IGNORED, *ignored]
        return cls(text, Context.of(path.parent, patterns))

    def bases(self) -> list[str]:
        """The images that it starts from, as far as they are spelled out."""
        stages, images = {"scratch"}, []
        for words, _ in _instructions(self.text):
            operands = [word for word in words[1:] if not word.startswith("--")]
            if words[0].upper() == "FROM" and operands:
                if operands[0].lower() not in stages and "$" not in operands[0]:
                    images.append(operands[0])
                stages.update(name.lower() for name in operands[2:])
        return images

    def build(self, client: APIClient, job: Job, arguments: Mapping[str, str], tag: str) -> None:
        settings = job.settings
        arguments = {**arguments, **settings.proxies, **settings.variables}
        if not settings.variables:
            self._send(client, job, self.text, arguments, tag)
            return
        # The builder has no way to lend a file or a variable without recording it. So they are
        # added to each stage of a draft, and the image is a copy of its files without its history.
        with _temporary(client, f"{tag}-loan") as loan, _temporary(client, f"{tag}-draft") as draft:
            with archive(settings.files) as tar:
                client.import_image_from_data(tar, *loan.split(":"))
            borrow = f"ARG {' '.join(settings.variables)}\nCOPY --from={loan} {FOLDER} {FOLDER}\n"
            text = "".join(
                source + borrow if words[0].upper() == "FROM" else source
                for words, source in _instructions(self.text)
            )
            self._send(client, job, text, arguments, draft)
            _flatten(client, job, draft, tag)

    def _send(
        self,
        client: APIClient,
        job: Job,
        text: str,
        arguments: Mapping[str, str],
        tag: str,
    ) -> None:
        # The engine drops these two after reading them, so that `COPY .` does not copy them.
        texts = {_NAME_IN_CONTEXT: text, ".dockerignore": f"{_NAME_IN_CONTEXT}\n.dockerignore\n"}
        with archive(texts, self.context) as tar:
            response = client.post(
                api_url(client, "/build"),
                params={
                    "t": tag,
                    "dockerfile": _NAME_IN_CONTEXT,
                    "buildargs": json.dumps(arguments),
                    "networkmode": NETWORK,
                    "forcerm": "1",
                },
                headers={
                    "Content-Type": "application/x-tar",
                    "X-Registry-Config": auth.encode_header(
                        auth.load_config().get_all_credentials()
                    ),
                },
                data=tar,
                stream=True,
            )
        if not response.ok:
            raise StepFailed(response.json()["message"], _FIX)
        step = ""
        with closing(
            CancellableStream(json_stream(response.iter_content(None)), response)
        ) as events:
            for event in job.follow(events):
                if started := _STEP.match(event.get("stream", "")):
                    step = started[1]
                    job.begin(step)
                elif "error" in event:
                    where = f"`{shorten(step, 200)}`: " if step else ""
                    raise StepFailed(where + event["error"].strip(), _FIX)
                else:
                    job.write(event.get("stream", "").encode(errors="replace"))


def _flatten(client: APIClient, job: Job, draft: str, tag: str) -> None:
    config = client.inspect_image(draft)["Config"]
    with _temporary(client, f"{tag}-files") as bare:
        with workbench(client, draft, job) as bench:
            bench.remove_traces()
            files = job.follow(client.export(bench.container, chunk_size=CHUNK_SIZE))
            client.import_image_from_stream(files, *bare.split(":"))
        with container(client, bare, config["Env"], config.get("Labels") or {}) as copy:
            client.commit(copy, *tag.split(":"))


@contextmanager
def _temporary(client: APIClient, tag: str) -> Iterator[str]:
    try:
        yield tag
    finally:
        with suppress(APIError):  # The build failed before there was one.
            client.remove_image(tag, force=True)


def _only_what_is_copied(text: str, folder: Path) -> list[str]:
    """Patterns that leave out the rest of the folder, so that a change there rebuilds nothing."""
    patterns = ["*"]
    for words, _ in _instructions(text):
        if words[0].upper() not in ("COPY", "ADD") or any("--from=" in word for word in words):
            continue
        for source in [word.lstrip("/") for word in words[1:-1] if not word.startswith("--")]:
            top = Path(source).parts[:1]
            is_plain = top and not re.search(r"""[$"'\\]""", source)
            if not is_plain or (folder / source).resolve() != folder.resolve() / source:
                return []
            patterns.append(f"!{top[0]}")
    return patterns


def _ignore_patterns(dockerfile: Path) -> list[str]:
    for name in (f"{dockerfile.name}.dockerignore", ".dockerignore"):
        if (path := dockerfile.with_name(name)).is_file():
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            return [line.strip() for line in lines if not line.startswith("#")]
    return []


def _instructions(text: str) -> Iterator[tuple[list[str], str]]:
    """Each instruction's words, and its source with the comments before it."""
    source = joined = ""
    for line in io.StringIO(f"{text}\n"):
        source += line
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        joined += line.rstrip().removesuffix("\\")
        if joined.strip() and not line.rstrip().endswith("\\"):
            yield joined.split(), source
            source = joined = ""
    if joined.strip():
        yield joined.split(), source
