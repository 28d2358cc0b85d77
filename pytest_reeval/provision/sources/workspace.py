"""Exports a git workspace as an archive of one tree, with no history."""

from __future__ import annotations

import asyncio
import posixpath
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

from pytest_reeval.common.errors import Code
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.content.evals import about_evals, could_be_eval
from pytest_reeval.provision.content.secret_files import masked_archive
from pytest_reeval.provision.problems import about
from pytest_reeval.provision.sources.git import Checkout, Repository, check_out
from pytest_reeval.spec.sources import Git


class ExportedWorkspace(TypedDict):
    tree: str
    archive: str

    masked: list[str]
    """The files that held a secret."""


async def export(workspace: Git, eval_files: Sequence[Path], host: Host) -> ExportedWorkspace:
    async def work() -> ExportedWorkspace:
        with about(f'workspace git("{workspace.address}")', Code.FETCH_FAILED):
            return await _export(workspace, eval_files, host)

    return await host.once(f"workspace {digest(workspace, eval_files, host.exposed)}", work)


async def _export(workspace: Git, eval_files: Sequence[Path], host: Host) -> ExportedWorkspace:
    checkout = await check_out(workspace, host)
    files = await checkout.repository.list_tree(checkout.tree)
    left_out: set[str] = set()
    if top := await _own_repository(workspace, checkout, host):
        known = {posixpath.relpath(path.resolve(), top / checkout.folder) for path in eval_files}
        suspects = {path: file for path, file in files.items() if could_be_eval(path)}
        contents = checkout.repository.read(suspects)
        left_out = await asyncio.to_thread(about_evals, files, contents, known)

    kept = {path: file for path, file in files.items() if path not in left_out}
    name, read = digest(checkout.tree, sorted(left_out)), partial(checkout.repository.read, kept)
    archive, masked = await asyncio.to_thread(masked_archive, name, read, host)
    return ExportedWorkspace(tree=checkout.tree, archive=str(archive), masked=masked)


async def _own_repository(workspace: Git, checkout: Checkout, host: Host) -> Path | None:
    """Return the top of the project's repository, if the workspace is from it or from a clone."""
    project = Repository(host.root, host)
    top = await project.run("rev-parse", "--show-toplevel")
    if not top.ok:
        return None
    remotes = (await project.run("remote", "--verbose")).stdout.split()
    same_remote = _owner_and_name(workspace.repo) in map(_owner_and_name, remotes)
    if same_remote or await project.resolve(f"{checkout.commit}^{{commit}}"):
        return Path(top.stdout.removesuffix("\n")).resolve()
    return None


def _owner_and_name(url: str) -> list[str]:
    return re.split("[/:]", url.lower().rstrip("/").removesuffix(".git"))[-2:]
