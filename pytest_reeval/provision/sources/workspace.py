"""Exports a git workspace as archives of its files, with no history."""

from __future__ import annotations

import asyncio
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from pytest_reeval.common.errors import Code
from pytest_reeval.common.evals import about_evals, could_be_eval
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.archives import cached_archives
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.content.secret_files import masking
from pytest_reeval.provision.problems import about
from pytest_reeval.provision.sources.checkout import Checkout, check_out
from pytest_reeval.provision.sources.repository import Repository
from pytest_reeval.spec.sources import Git


class ExportedWorkspace(TypedDict):
    tree: str
    archives: list[str]
    submodules: list[str]

    masked: list[str]
    """The files that held a secret."""


async def export(workspace: Git, eval_files: Sequence[Path], host: Host) -> ExportedWorkspace:
    async def work() -> ExportedWorkspace:
        with about(f'workspace git("{workspace.address}")', Code.FETCH_FAILED):
            return await _export(workspace, eval_files, host)

    return await host.once(f"workspace {digest(workspace, eval_files, host.exposed)}", work)


async def _export(workspace: Git, eval_files: Sequence[Path], host: Host) -> ExportedWorkspace:
    async with check_out(workspace, host, workspace.exclude) as checkout:
        left_out, masked = await _own_evals(checkout, eval_files, host), list[str]()
        files = masking(checkout.read(lambda path: path not in left_out), host, masked)
        archives = await asyncio.to_thread(cached_archives, files, host)
    folder = checkout.folder
    roots = [each.root for each in checkout.commits if not folder.startswith(each.root)]
    submodules = [root.removeprefix(folder).rstrip("/") for root in roots]
    return ExportedWorkspace(
        tree=checkout.id, archives=archives, submodules=submodules, masked=masked
    )


async def _own_evals(checkout: Checkout, eval_files: Sequence[Path], host: Host) -> set[str]:
    """Return what to leave out if the workspace, or a submodule of it, is the project's own."""
    project = Repository(host.root, host)
    if not (top := await project.answer("rev-parse", "--show-toplevel")):
        return set()
    remotes = [_owner_and_name(url) for url in (await project.output("remote", "-v")).split()]
    roots = [
        each.root
        for each in checkout.commits
        if _owner_and_name(each.commit.remote.url) in remotes
        or (not each.root and _owner_and_name(each.commit.remote.source.repo) in remotes)
        or await project.resolve(f"{each.commit.sha}^{{commit}}")
    ]
    if not roots:
        return set()
    paths = [posixpath.relpath(path.resolve(), Path(top).resolve()) for path in eval_files]
    known = {
        posixpath.relpath(f"/{root}{path}", f"/{checkout.folder}")
        for root in roots
        for path in paths
    }
    return await asyncio.to_thread(about_evals, checkout.paths, checkout.read(could_be_eval), known)


def _owner_and_name(url: str) -> list[str]:
    return re.split("[/:]", url.lower().rstrip("/").removesuffix(".git"))[-2:]
