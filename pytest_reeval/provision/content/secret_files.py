"""Masks secrets in files on their way into a sandbox, and removes them from the cache."""

from __future__ import annotations

import gzip
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pytest_reeval.common.errors import Code
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.tree import Tree, TreeEntry
from pytest_reeval.sandbox.known_secrets import KnownSecrets, masking_warning


def masked_copies(files: Iterable[tuple[str, TreeEntry]], host: Host) -> Tree:
    """Return a masked copy of each file that holds a secret. This blocks."""
    secrets, copies = KnownSecrets.of(host), {}
    for path, item in files if secrets else ():
        if _holds(item, secrets):
            copies[path] = TreeEntry(secrets.masked(item.read()), item.mode)
        if isinstance(item.source, Path) and path.endswith(".git/HEAD"):
            fix = 'Leave it out with glob=["*", "!.git/"], or use a git() workspace.'
            secrets.refuse_history(item.source.parent, Code.BAD_PART, fix)
    return copies


async def masked_content(path: str, content: bytes, host: Host) -> bytes:
    """Mask a file that an eval writes into a sandbox, and warn once for each such path."""

    async def warn() -> None:
        host.say(f"warning: {masking_warning([path])}")

    if (masked := KnownSecrets.of(host).masked(content)) != content:
        await host.once(f"masked {path}", warn)
    return masked


def masking(
    files: Iterable[tuple[str, TreeEntry]], host: Host, masked: list[str]
) -> Iterator[tuple[str, TreeEntry]]:
    """Yield the files with their secrets masked, and add the paths that had any to `masked`."""
    secrets = KnownSecrets.of(host)
    for path, item in files:
        if secrets and _holds(item, secrets):
            masked.append(path)
            yield path, TreeEntry(secrets.masked(item.read()), item.mode)
        else:
            yield path, item


def drop_from_cache(host: Host, needed: Iterable[str]) -> None:
    """Delete the fetched repositories and unneeded copies that hold a secret. This blocks."""
    secrets = KnownSecrets.of(host)
    for repository in host.cache.glob("git/*/"):
        if secrets.are_in_history(repository):
            shutil.rmtree(repository, ignore_errors=True)
    entries = {*host.cache.glob("contents/*"), *host.cache.glob("lfs/objects/*/*/*")}
    for entry in entries - set(map(Path, needed)):
        # Another run may remove the entry meanwhile.
        with suppress(FileNotFoundError):
            if entry.is_dir():
                files = (path for path in entry.rglob("*") if path.is_file())
                if any(_holds(TreeEntry(path), secrets) for path in files):
                    shutil.rmtree(entry)
            else:
                with gzip.open(entry) if entry.suffix == ".tgz" else entry.open("rb") as stream:
                    if secrets.are_in(stream):
                        entry.unlink()


def _holds(item: TreeEntry, secrets: KnownSecrets) -> bool:
    with item.open() as stream:
        return secrets.are_in(stream)
