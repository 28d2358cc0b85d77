"""What a kind of sandbox must do: start the supervisor, and hand back its stdio."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Protocol, Self

from pydantic import SerializeAsAny

from pytest_reeval.common.host import Host
from pytest_reeval.spec.declared import Declared, by_kind
from pytest_reeval.spec.values import Name


@dataclass(frozen=True, kw_only=True)
class ImageLayer:
    """Something that a harness or a plugin needs installed before any attempt."""

    title: str
    """How progress and errors name it: "the claude-code 2.1.358 CLI"."""

    run: tuple[str, ...]
    """Shell commands, run as root with the network and without secrets."""

    context: tuple[Path, str] | None = None
    """A folder of the host, and the path in the image that it is copied to first."""


class Instance(Protocol):
    """One started supervisor."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def freeze(self) -> str:
        """Keep the files as they are now, as an image that `launch` can start from."""

    async def stop(self) -> None:
        """End every process and delete every file."""


class Backend(Declared):
    """A kind of sandbox. Register subclasses in the `pytest_reeval.sandboxes` entry point group."""

    kind: str
    id: Name | None = None

    isolated: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.id or self.kind

    @property
    def installs_layers(self) -> bool:
        """False where an agent's CLI is whichever one is there already."""
        return False

    @property
    def is_silent(self) -> bool:
        """True while its engine is late to answer, which is time that no timeout should count."""
        return False

    def per_engine(self) -> Mapping[str, Self]:
        """The same sandbox on each engine that attempts spread over, by name if there are several.

        Each of these is prepared and launched on its own. `discard` is asked of the whole.
        """
        return {"": self}

    async def reach(self) -> None:
        """Raise ENGINE_UNAVAILABLE if its engine is down. Every attempt asks, so be quick."""

    def diagnose(self) -> str:
        """For `reeval doctor`: raise what would stop a run, or else describe it. Builds nothing."""
        return "ready"

    @abstractmethod
    async def prepare(self, layers: Sequence[ImageLayer], host: Host) -> str:
        """Check that this machine can run the sandbox, and return an image with `layers` in it."""

    @abstractmethod
    async def launch(self, image: str, *, network: bool) -> Instance:
        """Start the supervisor. It has no network but loopback, unless `network`."""

    @abstractmethod
    async def discard(self, image: str) -> None:
        """Delete an image that `Instance.freeze` made."""


AnyBackend = Annotated[
    SerializeAsAny[Backend], by_kind("pytest_reeval.sandboxes", "{kind: docker}")
]
