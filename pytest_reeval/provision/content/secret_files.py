"""Masking secrets in the files on their way into a sandbox, and dropping them from the cache."""

from __future__ import annotations

import gzip
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pytest_reeval.common.errors import Code
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.cache import cached, digest
from pytest_reeval.provision.content.tree import Tree, TreeEntry, write_archive
from pytest_reeval.sandbox.known_secrets import KnownSecrets, note_on


def masked_copies(files: Iterable[tuple[str, TreeEntry]], host: Host) -> Tree:
    """Blocks. Each of the files that holds a secret, with that secret masked."""
    secrets, copies = KnownSecrets.of(host), {}
    for path, item in files if secrets else ():
        if _holds(item, secrets):
            copies[path] = TreeEntry(secrets.masked(item.read()), item.mode)
        if isinstance(item.source, Path) and path.endswith(".git/HEAD"):
            fix = 'Leave it out with glob=["*", "!.git/"], or use a git() workspace.'
            secrets.refuse_history(item.source.parent, Code.BAD_PART, fix)
    return copies


async def masked_content(path: str, content: bytes, host: Host) -> bytes:
    """What an eval writes into a sandbox. The run is told once of each path that was masked."""

    async def warn() -> None:
        host.say(f"warning: {note_on([path])}")

    if (masked := KnownSecrets.of(host).masked(content)) != content:
        await host.once(f"masked {path}", warn)
    return masked


def masked_archive(
    name: str, read: Callable[[], Iterable[tuple[str, TreeEntry]]], host: Host
) -> tuple[Path, list[str]]:
    """Blocks. A cached archive of the files that `name` stands for, and which were masked."""
    known = host.cache / "contents" / f"{name}.tar"
    is_clean = known.exists() and not _holds(TreeEntry(known), KnownSecrets.of(host))
    copies = {} if is_clean else masked_copies(read(), host)

    def write(archive: Path) -> None:
        with archive.open("wb") as out:
            write_archive(((path, copies.get(path, item)) for path, item in read()), out)

    return cached(host, f"{digest(name, copies)}.tar" if copies else known.name, write), [*copies]


def drop_from_cache(host: Host, needed: Iterable[str]) -> None:
    """Blocks. A fetched commit holds what was masked, and so may the copies of earlier runs."""
    secrets = KnownSecrets.of(host)
    for repository in host.cache.glob("git/*/"):
        if secrets.are_in_history(repository):
            shutil.rmtree(repository, ignore_errors=True)
    for entry in set(host.cache.glob("contents/*")) - set(map(Path, needed)):
        # Another run may sweep it meanwhile.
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
