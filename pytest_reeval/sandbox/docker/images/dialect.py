"""Fits a Dockerfile to the builder of one engine, or says why that builder cannot build it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from docker import APIClient

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile, context_paths, mounted_path
from pytest_reeval.sandbox.docker.images.syntax import Instruction, mount_options

NAME_IN_CONTEXT = ".reeval-dockerfile"

_ONLY_IN_BUILDKIT = (
    r"(?im)^\s*(RUN\s+--|(COPY|ADD)\s.*--chmod=)|\b(BUILD|TARGET)(PLATFORM|OS|ARCH|VARIANT)\b"
)


@dataclass(frozen=True)
class Dialect:
    engine: str
    """Either "Docker" or "Podman"."""

    version: str
    platform: str
    has_containerd_store: bool = False

    @classmethod
    def of(cls, client: APIClient) -> Dialect:
        facts = client.version()
        is_podman = any("Podman" in part["Name"] for part in facts.get("Components") or ())
        engine = "Podman" if is_podman else "Docker"
        has_store = "io.containerd.snapshotter" in str(client.info().get("DriverStatus"))
        return cls(engine, facts["Version"], f"{facts['Os']}/{facts['Arch']}", has_store)

    @property
    def is_classic(self) -> bool:
        """Whether it is a Docker whose BuildKit cannot be sent a context (moby/moby#47717)."""
        return self.has_containerd_store and not self._is_at_least(docker=(27, 5), podman=(0, 0))

    @property
    def has_buildkit(self) -> bool:
        return self.engine == "Docker" and not self.is_classic

    @property
    def _has_heredocs(self) -> bool:
        return self._is_at_least(docker=(23, 0), podman=(4, 8)) and not self.is_classic

    def __str__(self) -> str:
        return f"{self.engine} {self.version}"

    def needs_frontend(self, dockerfile: Dockerfile, needed: Sequence[Instruction]) -> str | None:
        """Return why the engine's own builder cannot build what is needed, if it cannot."""
        if dockerfile.has_own_frontend:
            return f"its syntax line names {dockerfile.frontend}"
        # An older builder would run the first line alone, which leaves an empty file.
        lines = (step.line for step in needed if step.heredocs is not None)
        if not self._has_heredocs and (line := next(lines, None)):
            return f"line {line} has a heredoc, which needs Docker 23 or Podman 4.8"
        return None

    def check(self, dockerfile: Dockerfile, needed: Sequence[Instruction]) -> None:
        """Raise if this engine cannot build the instructions that the target needs."""
        path = dockerfile.options.dockerfile
        # The classic builder skips no stage, and has no value for the platform arguments.
        if self.is_classic and (
            self.needs_frontend(dockerfile, dockerfile.instructions)
            or re.search(_ONLY_IN_BUILDKIT, dockerfile.text)
        ):
            raise ReevalError(
                Code.IMAGE_CONFIG,
                f"{self} cannot build {path}: it needs BuildKit, whose API does not work with the "
                "containerd image store before Docker 27.5. Upgrade, or turn that store off.",
            )
        reason = self.needs_frontend(dockerfile, needed)
        if reason and not (self.has_buildkit and dockerfile.frontend):
            fix = "Use a newer engine, or write it without the heredoc."
            if dockerfile.has_own_frontend:
                fix = "Only Docker follows that line, so use docker()."
            elif self.has_buildkit:
                fix = "Use a newer engine, or start the file with `# syntax=docker/dockerfile:1`."
            raise ReevalError(Code.IMAGE_CONFIG, f"{self} cannot build {path}: {reason}. {fix}")
        for step in needed:
            for mount in filter(None, map(_secret_mount, step.flags)):
                if mount.get("required", "false").lower() not in ("false", "0"):
                    raise ReevalError(
                        Code.IMAGE_CONFIG,
                        f"line {step.line} of {path} requires a mount of type {mount['type']}, but "
                        "a build gets no secret and no SSH agent. Build the image yourself and "
                        "name it in `image`.",
                    )

    def fitted(self, step: Instruction, is_needed: bool) -> Instruction:
        """Return the instruction without what would only make this engine fail."""
        if step.heredocs is not None and not is_needed and not self._has_heredocs:
            # The builder parses the stages that it skips. If it did run this, it would fail.
            blank = "\n" * ((step.source + step.heredocs).count("\n") - 1)
            return Instruction("RUN", (), "exit 1", step.line, f"{blank}RUN exit 1\n")
        # A mount of a secret that is not given does nothing, and --link only helps the cache.
        has_link = self._is_at_least(docker=(23, 0), podman=(5, 6)) and not self.is_classic
        return step.with_flags(
            flag
            for flag in step.flags
            if not _secret_mount(flag) and (has_link or flag.partition("=")[0] != "--link")
        )

    def _is_at_least(self, *, docker: tuple[int, int], podman: tuple[int, int]) -> bool:
        numbers = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        return numbers >= (docker if self.engine == "Docker" else podman)


def reading_from(step: Instruction, image: str) -> Instruction:
    """Return the instruction with `image` as its context, if it could pick up our Dockerfile.

    The engine's API takes the Dockerfile among the context's files, where `COPY .` finds it.
    """
    if step.keyword == "RUN":
        return step.with_flags(
            f"{flag},from={image}" if _is_root(mounted_path(flag)) else flag for flag in step.flags
        )
    paths = context_paths(step)
    # ADD has no --from, but copies a folder as COPY does.
    if (paths and all(map(_is_root, paths))) or (
        step.keyword == "COPY" and any(map(_may_have_our_dockerfile, paths))
    ):
        return step.with_flags([f"--from={image}", *step.flags], "COPY")
    return step


def _is_root(path: str | None) -> bool:
    return path is not None and not _relative(path)


def _may_have_our_dockerfile(path: str) -> bool:
    return _is_root(path) or "$" in path or fnmatchcase(NAME_IN_CONTEXT, _relative(path))


def _relative(path: str) -> str:
    return posixpath.normpath("/" + path.strip("\"'")).lstrip("/")


def _secret_mount(flag: str) -> dict[str, str] | None:
    mount = mount_options(flag)
    return mount if mount and mount["type"] in ("secret", "ssh") else None
