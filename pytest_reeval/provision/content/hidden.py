"""Copies hidden tests once for the whole run, so that every attempt is graded by the same ones."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.cache import cached_folder, digest
from pytest_reeval.provision.content.files import item_of, read_directory
from pytest_reeval.provision.content.secret_files import masked_copies
from pytest_reeval.provision.content.tree import Tree
from pytest_reeval.provision.problems import about
from pytest_reeval.sandbox.known_secrets import masking_warning
from pytest_reeval.spec.files import Content, Directory, File

Source = File | Directory

_NOT_IN_THE_PLAN = (
    "read now, and is in no fingerprint, as the eval's code does not show that path. To have a "
    'change noticed, name it in the eval, as in directory(f"hidden/{name}").'
)


@dataclass
class HiddenFiles:
    digests: dict[str, str] = field(default_factory=dict)
    """The hash of each source that the plan found in the evals' code, by its key."""

    written: set[Path] = field(default_factory=set)
    """The paths that the evals write themselves, which are therefore read each time."""

    def add(self, source: Source) -> str:
        """Return the hash of a source, or "" if it cannot be an input of the run. This blocks."""
        if (key := _key(source)) not in self.digests:
            try:
                self.digests[key] = digest(_read(source))
            except (OSError, ValueError, ReevalError):
                # If the eval really passes it to `c.seal`, that call reports the problem.
                return ""
        return self.digests[key]

    async def keep(self, source: Source, host: Host) -> Path:
        """Return the path of the run's copy of a source, which is made on first use."""

        @about("c.seal()")
        def copy() -> str:
            name = digest(tree := _read(source))
            if self.digests.get(key, name) != name:
                message = f"{source.path} was changed during the run. Undo that and resume."
                raise ReevalError(Code.INPUT_CHANGED, message)
            if key not in self.digests and not is_temporary:
                host.say(f"warning: {source.path} is {_NOT_IN_THE_PLAN}")
            if copies := masked_copies(tree.items(), host):
                host.say(f"warning: {masking_warning(copies)}")
            return str(cached_folder(host, tree | copies))

        key = _key(source)
        is_temporary = not source.path.is_relative_to(host.root) or is_among(source, self.written)
        if key not in self.digests and is_temporary:
            folder = await asyncio.to_thread(copy)
        else:
            folder = await host.once(
                f"hidden {digest(key, host.exposed)}", lambda: asyncio.to_thread(copy)
            )
            if not os.path.isdir(folder):
                # The cache was removed in mid-run. The files are copied again if they are the same.
                folder = await asyncio.to_thread(copy)
        return Path(folder) if isinstance(source, Directory) else Path(folder, source.path.name)

    async def kept(self, content: Content, host: Host) -> Content:
        """Return a value of `files` with its paths replaced by the run's copies."""
        try:
            return await self._kept(content, host)
        except ReevalError as error:
            is_a_mistake = error.code is Code.BAD_PART
            raise ReevalError(Code.MISUSE if is_a_mistake else error.code, error.message) from None

    async def _kept(self, content: Content, host: Host) -> Content:
        if isinstance(content, File):
            return content.model_copy(update={"path": await self.keep(content, host)})
        if isinstance(content, tuple):
            copies = [(each, await self.keep(each, host)) for each in content]
            return tuple(each.model_copy(update={"path": path}) for each, path in copies)
        copy = masked_copies([("", item_of(content))], host)
        return copy[""].read() if copy else content


def is_among(source: Source, paths: Iterable[Path]) -> bool:
    """Return whether a source is one of `paths`, lies within one, or contains one."""
    own = source.path
    return any(each.is_relative_to(own) or own.is_relative_to(each) for each in paths)


def _key(source: Source) -> str:
    options = (source.glob, source.default_ignores) if isinstance(source, Directory) else ()
    return repr((os.path.realpath(source.path), *options))


def _read(source: Source) -> Tree:
    if isinstance(source, Directory):
        return read_directory(source)
    return {source.path.name: item_of(source)}
