"""Applies a commit's .gitattributes as a checkout on Linux does, whatever the user's settings."""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pytest_reeval.provision.content.tree import Tree, TreeEntry
from pytest_reeval.provision.sources import lfs
from pytest_reeval.provision.sources.git import Commit
from pytest_reeval.provision.sources.repository import GitEntries, Repository

_NO_SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": f"'core.attributesFile={os.devnull}' 'core.ignoreCase=false'",
    "GIT_ATTR_NOSYSTEM": "1",
}


async def checked_out(
    commit: Commit, entries: GitEntries, wanted: GitEntries, scratch: Path
) -> tuple[Tree, dict[str, dict[str, str]]]:
    """Return those of `wanted` that a checkout changes, and the attributes that change them.

    `entries` is the whole commit. The files that are returned may lie in `scratch`.
    """
    rules = {
        path: entry
        for path, entry in entries.items()
        if path.endswith(".gitattributes") and posixpath.basename(path) == ".gitattributes"
        if entry.mode in ("file", "executable")
    }
    if not rules:
        return {}, {}
    # In a repository of its own, git has none of the user's filters and settings.
    folder = Path(tempfile.mkdtemp(dir=scratch))
    plain = Repository(folder, commit.repository.host, _NO_SETTINGS)
    hashes = "sha256" if len(commit.sha) == 64 else "sha1"
    await plain.output("init", "--template=", f"--object-format={hashes}")
    await _add_to_index(plain, commit, rules)
    attributes = await _attributes(plain, [p for p, e in wanted.items() if e.mode != "symlink"])

    marked = {path: wanted[path] for path, given in attributes.items() if "filter" in given}
    files = await lfs.contents(commit, entries, marked, scratch) if marked else {}
    rest = {
        path: wanted[path]
        for path, given in attributes.items()
        if path not in files and given.keys() != {"filter"}
    }
    if rest:
        await _add_to_index(plain, commit, rest)
        paths = (os.fsencode(path) + b"\0" for path in rest)
        written = await plain.output("checkout-index", "--temp", "-z", "--stdin", stdin=paths)
        for line in written.split("\0")[:-1]:
            name, _, path = line.partition("\t")
            files[path] = TreeEntry(folder / name, rest[path].mode)
    return files, {path: attributes[path] for path in files}


async def _attributes(plain: Repository, paths: list[str]) -> dict[str, dict[str, str]]:
    """Return the attributes that have an effect on a checkout, for each path that has any."""
    asked = (os.fsencode(path) + b"\0" for path in paths)
    answer = await plain.output("check-attr", "--cached", "--all", "-z", "--stdin", stdin=asked)
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for path, name, value in zip(*[iter(answer.split("\0")[:-1])] * 3, strict=True):
        is_encoded = name == "working-tree-encoding" and value not in ("set", "unset")
        if is_encoded or (name, value) in (("eol", "crlf"), ("ident", "set"), ("filter", "lfs")):
            found[path][name] = value
    return found


async def _add_to_index(plain: Repository, commit: Commit, files: GitEntries) -> None:
    def blobs() -> Iterator[bytes]:
        for _, item in commit.repository.read(files):
            yield b"blob\ndata %d\n%s\n" % (item.size, item.read())

    await plain.output("fast-import", "--quiet", stdin=blobs())
    lines = (os.fsencode(f"100644 {entry.id}\t{path}\0") for path, entry in files.items())
    await plain.output("update-index", "-z", "--index-info", stdin=lines)
