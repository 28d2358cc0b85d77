"""`reeval checkout`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from pytest_reeval.cli.project_runs import ProjectRuns, reads_runs
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import shown
from pytest_reeval.history import git
from pytest_reeval.history.stored import PATCH


@click.command()
@click.argument("run", default="latest")
@click.argument("folder", required=False, type=Path)
@click.option("--no-patch", is_flag=True, help="Leave out the run's uncommitted changes.")
@reads_runs
def checkout(reader: ProjectRuns, run: str, folder: Path | None, no_patch: bool) -> None:
    """Make a git worktree of the project as it was when RUN started."""
    output, store, stored = reader.output, reader.archive.store, reader.archive.open(run)
    if not (sha := stored.run.git_sha):
        message = f"run {stored.id} was made outside git, or before the first commit."
        raise ReevalError(Code.GIT_FAILED, f"{message} Choose another: reeval history")
    patch = None if no_patch else stored.read(PATCH)
    if stored.run.git_dirty and not patch and not no_patch:
        message = f"run {stored.id} had uncommitted changes, and its {PATCH} is missing."
        advice = "Restore it from git or, for the commit alone, add --no-patch."
        raise ReevalError(Code.BAD_RECORD, f"{message} {advice}")
    into = (folder or store.home / "checkouts" / stored.id).absolute()
    if os.path.lexists(into) and not (into.is_dir() and not any(into.iterdir())):
        message = f"{shown(into)} is already there. Use it, or name a new folder after the run."
        raise ReevalError(Code.CANNOT_WRITE, message)
    if not folder:
        store.create()
    project = git.check_out(store.root, sha, patch, into)
    output.data = {"run": stored.id, "path": str(into), "gitSha": sha, "patched": bool(patch)}
    output.say(f"Checked out {sha[:12]}{' with the uncommitted changes' * bool(patch)}.")
    output.say(f"Next: cd {shown(project)}\nTo remove it: git worktree remove -f {shown(into)}")
