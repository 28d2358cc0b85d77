"""Which layers make up an image. Each is named by a hash of its parent and its own inputs."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from docker import APIClient
from docker.errors import APIError, NotFound

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.docker.images import DEFAULT_BASE
from pytest_reeval.sandbox.docker.images.build_container import (
    BuildContainer,
    container,
    inspect,
    workbench,
)
from pytest_reeval.sandbox.docker.images.builder import Builder
from pytest_reeval.sandbox.docker.images.context import Context, archive
from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile
from pytest_reeval.sandbox.docker.images.failures import StepFailed
from pytest_reeval.sandbox.docker.images.job import CHUNK_SIZE, ImageJob
from pytest_reeval.sandbox.known_secrets import KnownSecrets, note_on
from pytest_reeval.spec.backend import ImageLayer

REPOSITORY = "pytest-reeval"
BASE_ARGUMENT = "REEVAL_BASE"
OUR_NODE = "/opt/reeval/node"
"""Where an image with another base gets the default base's /usr/local, which is Node."""

_TOOLCHAIN_LABEL = "pytest-reeval.toolchain"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# An agent's CLI needs our Node even where `node` is the older one of the user's project.
_PIN_NODE = rf"""for tool in {OUR_NODE}/bin/*; do
  if [ -f "$tool" ] && head -c 30 "$tool" | grep -qaE '^#!/usr/bin/env( -S)? node'; then
    sed -i --follow-symlinks '1s| node| {OUR_NODE}/bin/node|' "$tool"
  fi
done"""


@dataclass(frozen=True)
class Image:
    id: str
    path: str
    """Its PATH variable."""

    labels: Mapping[str, str]


@dataclass(frozen=True)
class Stack:
    client: APIClient
    engine: str
    host: Host
    cancelled: threading.Event

    def as_is(self, name: str) -> Image:
        if image := self._find(name):
            return image
        raise ReevalError(
            Code.IMAGE_MISSING,
            f"the image {name} was not found. `image` is used as is, so pull or build it first, "
            "or use `from_` or `dockerfile` to have it built.",
        )

    def build(
        self,
        from_: str | None,
        dockerfile: Path | None,
        install: Sequence[str],
        layers: Sequence[ImageLayer],
    ) -> Image:
        if dockerfile:
            image = self._with_toolchain(self._from_dockerfile(dockerfile), dockerfile.name)
        else:
            image = self._on_base(from_ or DEFAULT_BASE)
        if install:
            image = self._with_install(image, install)
        # A harness is common to many environments, so it goes below their plugins.
        harnesses = [layer for layer in layers if not layer.context]
        plugins = sorted((layer for layer in layers if layer.context), key=lambda it: it.title)
        for layer in dict.fromkeys(harnesses + plugins):
            image = self._with_layer(image, layer)
        return image

    def _on_base(self, name: str) -> Image:
        return self._with_toolchain(self._pulled(name), name)

    def _pulled(self, name: str) -> Image:
        def pull(job: ImageJob) -> None:
            fix = "Check the image's name, and run `docker login` if it is private."
            try:
                events = self.client.pull(name, stream=True, decode=True)
            except APIError as error:
                raise StepFailed(str(error.explanation), fix) from None
            for event in job.follow(events):
                if "error" in event:
                    raise StepFailed(event["error"], fix)
                job.write(f"{event.get('id', '')} {event.get('status', '')}\n".encode())

        return self._ensure(name, f"pulling {name}", pull)

    def _from_dockerfile(self, path: Path) -> Image:
        read, secrets = Dockerfile.read(path), KnownSecrets.of(self.host)
        text = secrets.masked(read.text.encode()).decode()
        dockerfile = Dockerfile(text, read.context.without(secrets))
        if masked := [*dockerfile.context.masked, *[path.name] * (text != read.text)]:
            self.host.say(f"warning: {note_on(masked)}")
        bases = [self._pulled(name).id for name in dockerfile.bases()]
        arguments = {}
        if BASE_ARGUMENT in dockerfile.text:
            arguments[BASE_ARGUMENT] = self._on_base(DEFAULT_BASE).id
        tag = _tag("dockerfile", dockerfile.text, dockerfile.context.digest(), bases, arguments)
        shown = path.relative_to(self.host.root) if path.is_relative_to(self.host.root) else path
        return self._ensure(
            tag, f"building {shown}", Builder(self.client, dockerfile, arguments, tag).build
        )

    def _with_toolchain(self, base: Image, name: str) -> Image:
        if _TOOLCHAIN_LABEL in base.labels:
            return base
        script = Path(__file__).with_name("toolchain.sh").read_text(encoding="utf-8")
        tag = _tag("toolchain", base.id, script, DEFAULT_BASE)
        if image := self._find(tag):
            return image
        node = self._pulled(DEFAULT_BASE)
        env = [f"PATH={base.path}:{OUR_NODE}/bin"]

        def make(job: ImageJob) -> None:
            fix = "Start from a Debian or Ubuntu image: the toolchain needs glibc and apt-get."
            with workbench(self.client, base.id, job, env, {_TOOLCHAIN_LABEL: ""}) as bench:
                bench.run("command -v apt-get", fix=fix)
                bench.run(script, called="installing its tools", fix="Use a current base image.")
                if base.id != node.id:
                    self._copy_node(bench, node)
                bench.commit(tag)

        return self._ensure(tag, f"building the toolchain on {name}", make)

    def _copy_node(self, bench: BuildContainer, node: Image) -> None:
        with container(self.client, node.id) as source:
            files, _ = self.client.get_archive(source, "/usr/local", chunk_size=CHUNK_SIZE)
            bench.put(bench.job.follow(files), "/reeval")
        bench.run(
            f"mkdir -p {Path(OUR_NODE).parent} && mv /reeval/local {OUR_NODE}"
            f" && {OUR_NODE}/bin/node --version",
            called="adding Node",
            fix="Start from Debian 11, Ubuntu 20.04 or later, for the engine's own architecture.",
        )

    def _with_install(self, parent: Image, commands: Sequence[str]) -> Image:
        def steps(bench: BuildContainer) -> None:
            for command in commands:
                bench.run(command, fix="Fix that `install` command.")

        return self._layer(parent, "the install layer", "install", list(commands), steps)

    def _with_layer(self, parent: Image, layer: ImageLayer) -> Image:
        context, target = None, ""
        if layer.context:
            context, target = Context.of(layer.context[0]), layer.context[1]

        def steps(bench: BuildContainer) -> None:
            if context:
                with archive({}, context, target) as tar:
                    bench.put(tar)
            fix = f"Check how {layer.title} is declared."
            for command in layer.run:
                bench.run(command, fix=fix, path=f"{OUR_NODE}/bin:{parent.path}")
            bench.run(_PIN_NODE, called="pinning Node", fix=fix)

        inputs = [layer.run, target, context and context.digest()]
        return self._layer(parent, layer.title, layer.title, inputs, steps)

    def _layer(
        self,
        parent: Image,
        title: str,
        name: str,
        inputs: object,
        steps: Callable[[BuildContainer], None],
    ) -> Image:
        tag = _tag(name, parent.id, inputs)

        def make(job: ImageJob) -> None:
            with workbench(self.client, parent.id, job) as bench:
                steps(bench)
                bench.commit(tag)

        return self._ensure(tag, f"building {title}", make)

    def _ensure(self, name: str, doing: str, make: Callable[[ImageJob], None]) -> Image:
        if image := self._find(name):
            return image
        slug = _slug(f"{name.removeprefix(f'{REPOSITORY}:')} {self.engine}")
        job = ImageJob(doing, slug, self.host, self.cancelled)
        with job.turn():
            if not self._find(name):
                job.run(make)
        return self.as_is(name)

    def _find(self, name: str) -> Image | None:
        try:
            found = inspect(self.client, name)
        except NotFound:
            return None
        except APIError as error:
            message = f"cannot look up the image {name} ({error.explanation}). Check its name."
            raise ReevalError(Code.IMAGE_CONFIG, message) from None
        config = found.get("Config") or {}
        env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        return Image(found["Id"], env.get("PATH", _DEFAULT_PATH), config.get("Labels") or {})


def _tag(name: str, *inputs: object) -> str:
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()
    return f"{REPOSITORY}:{_slug(name.removeprefix('the '))[:60] or 'layer'}-{digest[:16]}"


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9][a-z0-9.]*", name.lower()))[:200]
