"""Finds the contents of the files that Git LFS stores outside a repository."""

from __future__ import annotations

import asyncio
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.globs import matcher
from pytest_reeval.common.text import comma_separated
from pytest_reeval.provision.content.tree import Tree, TreeEntry
from pytest_reeval.provision.sources.git import Commit
from pytest_reeval.provision.sources.repository import GitEntries, Repository, reason, without_login

_POINTER = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\s+"
    rb"oid sha256:([0-9a-f]{64})\s+size ([0-9]{1,18})\s*"
)
_TRANSIENT = re.compile(r"dial tcp|connection reset|timeout|EOF|Server error|Rate limit")


class _Pointer(NamedTuple):
    oid: str
    size: int

    def find(self, stores: Iterable[Path]) -> Path | None:
        paths = (store / "objects" / self.oid[:2] / self.oid[2:4] / self.oid for store in stores)
        return next((p for p in paths if p.is_file() and p.stat().st_size == self.size), None)


async def contents(commit: Commit, entries: GitEntries, marked: GitEntries, scratch: Path) -> Tree:
    """Return the contents of each of `marked` that is a pointer, and download what is absent."""
    settings = await commit.config(".lfsconfig", entries)
    include, exclude = (
        _patterns(settings.get(f"lfs.fetch{w}", "")) for w in ("include", "exclude")
    )
    is_included, is_excluded = matcher(include or ["*"]), matcher(exclude)
    marked = {p: entry for p, entry in marked.items() if is_included(p) and not is_excluded(p)}
    pointers = await asyncio.to_thread(dict, _pointers(commit.repository.read(marked)))
    stores = [commit.repository.host.cache / "lfs"]
    if clone := commit.clone:
        stores.append(clone.git_folders[1] / clone.config.get("lfs.storage", "lfs"))
        settings |= clone.config

    if absent := {pointer for pointer in pointers.values() if not pointer.find(stores)}:
        server = settings.get("remote.origin.lfsurl"), settings.get("lfs.url")
        stderr = await _download(commit, absent, server[1] or server[0], stores[0], scratch)
        if missing := [path for path, pointer in pointers.items() if not pointer.find(stores)]:
            raise _explain(commit, missing, stderr)
    found = ((path, pointer.find(stores)) for path, pointer in pointers.items())
    return {path: TreeEntry(file, marked[path].mode) for path, file in found if file}


def _patterns(listed: str) -> list[str]:
    return [pattern for each in listed.split(",") if (pattern := each.strip())]


def _pointers(files: Iterable[tuple[str, TreeEntry]]) -> Iterator[tuple[str, _Pointer]]:
    for path, item in files:
        if found := _POINTER.fullmatch(item.read()):
            yield path, _Pointer(found[1].decode(), int(found[2]))


async def _download(
    commit: Commit, pointers: set[_Pointer], server: str | None, store: Path, scratch: Path
) -> str:
    """Have git-lfs fetch into `store`, and return its stderr.

    It fetches whole commits, so it is given one that holds only these pointers.
    """
    host, remote = commit.repository.host, commit.remote
    repository = Repository.bare(Path(tempfile.mkdtemp(dir=scratch)), host)
    await repository.output("init", "--bare", "--template=", "--initial-branch=main")
    script = ["commit refs/heads/main\ncommitter reeval <> 0 +0000\ndata 0\n"]
    for oid, size in pointers:
        text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n"
        script.append(f"M 100644 inline {oid}\ndata {len(text)}\n{text}\n")
    await repository.output("fast-import", "--quiet", stdin=map(str.encode, script))
    size = sum(pointer.size for pointer in pointers)
    host.say(
        f"fetching {size / 1e6:,.1f} MB of LFS files from {without_login(server or remote.url)}"
    )
    store.mkdir(parents=True, exist_ok=True)
    # Only the objects are kept, since git-lfs also writes logs there that list the variables.
    with tempfile.TemporaryDirectory(dir=store) as storage:
        fetched = await repository.run(
            *remote.credentials(host),
            *("-c", f"remote.origin.url={remote.url}", "-c", f"lfs.storage={storage}"),
            *(("-c", f"lfs.url={server}") if server else ()),
            *("-c", "lfs.fetchRecentAlways=false", "-c", "lfs.transfer.maxRetries=2"),
            *("lfs", "fetch", "--include=", "--exclude=", "origin", "main"),
        )
        for arrived in filter(None, (pointer.find([Path(storage)]) for pointer in pointers)):
            kept = store / arrived.relative_to(storage)
            kept.parent.mkdir(parents=True, exist_ok=True)
            arrived.replace(kept)
    return remote.without_token(fetched.stderr, host)


def _explain(commit: Commit, missing: list[str], stderr: str) -> ReevalError:
    files = f"Git LFS stores {without_login(comma_separated(missing))}"
    if "'lfs' is not a git command" in stderr:
        problem = "and git-lfs is not on this machine's PATH. Install it."
        return ReevalError(Code.FETCH_FAILED, f"{files}, {problem}")
    lines = [line for line in stderr.splitlines() if not line.startswith(("fetch:", "Fetching"))]
    why = reason("\n".join(lines))
    message = f"{files}, which could not be fetched ({why}). Check this machine's git credentials."
    if commit.clone:
        message += " Or run git lfs fetch (lfs: true in actions/checkout)."
    code = Code.FETCH_TRANSIENT if _TRANSIENT.search(stderr) else Code.FETCH_FAILED
    return ReevalError(code, message)
