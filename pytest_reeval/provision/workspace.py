"""A git workspace, as an archive of one tree: no history comes with it."""

from __future__ import annotations

import asyncio
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_reeval.provision.cache import cached, digest
from pytest_reeval.provision.evals import about_evals, could_be_eval
from pytest_reeval.provision.git import Checkout, Repository, check_out
from pytest_reeval.provision.problems import about
from pytest_reeval.provision.tree import write_archive
from pytest_reeval.spec.errors import Code
from pytest_reeval.spec.host import Host
from pytest_reeval.spec.sources import Git


async def export(workspace: Git, eval_files: Sequence[Path], host: Host) -> tuple[str, str]:
    """The workspace's tree id, and the path of its archive."""

    async def work() -> list[str]:
        with about(f'workspace git("{workspace.address}")', Code.FETCH_FAILED):
            return await _export(workspace, eval_files, host)

    tree, archive = await host.once(f"workspace {digest(workspace, eval_files)}", work)
    return tree, archive


async def _export(workspace: Git, eval_files: Sequence[Path], host: Host) -> list[str]:
    checkout = await check_out(workspace, host)
    files = await checkout.repository.list_tree(checkout.tree)
    left_out: set[str] = set()
    if top := await _own_repository(workspace, checkout, host):
        known = {posixpath.relpath(path.resolve(), top / checkout.folder) for path in eval_files}
        suspects = {path: file for path, file in files.items() if could_be_eval(path)}
        contents = checkout.repository.read(suspects)
        left_out = await asyncio.to_thread(about_evals, files, contents, known)

    def write(archive: Path) -> None:
        kept = {path: file for path, file in files.items() if path not in left_out}
        with archive.open("wb") as out:
            write_archive(checkout.repository.read(kept), out)

    name = f"{digest(checkout.tree, sorted(left_out))}.tar"
    return [checkout.tree, str(await asyncio.to_thread(cached, host, name, write))]


async def _own_repository(workspace: Git, checkout: Checkout, host: Host) -> Path | None:
    """The top of the project's repository, if the workspace is from it or from a clone of it."""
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
