"""`reeval record`, `reeval checkout` and `reeval export`: making files from a stored run."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import click

from pytest_reeval.cli.archive import Reader, reads_runs
from pytest_reeval.history import git, recording
from pytest_reeval.history.atif import trajectory
from pytest_reeval.history.options import Artifacts
from pytest_reeval.history.scan import Scanner
from pytest_reeval.history.stored import PATCH, shown
from pytest_reeval.results.store import attempt_folder
from pytest_reeval.spec.errors import Code, ReevalError, WarningCode
from pytest_reeval.spec.text import plural


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--artifacts",
    type=click.Choice(get_args(Artifacts)),
    help="Which attempts keep their files, in place of history.artifacts.",
)
@click.option("--allow-incomplete", is_flag=True, help="Record a run that was cut short.")
@click.option("--skip-secret-scan", is_flag=True, help="Record what looks like a secret too.")
@reads_runs
def record(
    reader: Reader,
    runs: Sequence[str],
    artifacts: Artifacts | None,
    allow_incomplete: bool,
    skip_secret_scan: bool,
) -> None:
    """Copy runs, by default the latest, into the history that is committed."""
    from pytest_reeval.plan.project import read_variables

    output, archive = reader.output, reader.archive
    variables = read_variables(archive.store.root)
    results: list[dict[str, object]] = []
    output.data = {"runs": results}
    for stored in [archive.open(name) for name in runs or ["latest"]]:
        done = recording.record(
            stored,
            archive.history,
            artifacts=artifacts or reader.options.artifacts,
            scanner=None if skip_secret_scan else Scanner(variables, stored.run.secret_variables),
            allow_incomplete=allow_incomplete,
        )
        results.append({"run": stored.id, "path": shown(done.path), "new": done.is_new})
        output.say(f"{'Recorded' if done.is_new else 'Already recorded'}: {shown(done.path)}")
        if done.warning:
            output.warn(WarningCode.PATCH_LEFT_OUT, done.warning)
    output.say(f"Next: git add {shown(archive.history)}, and commit")


@click.command()
@click.argument("run", default="latest")
@click.argument("folder", required=False, type=Path)
@click.option("--no-patch", is_flag=True, help="Leave out the run's uncommitted changes.")
@reads_runs
def checkout(reader: Reader, run: str, folder: Path | None, no_patch: bool) -> None:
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


@click.command()
@click.argument("run", default="latest")
@click.option("--out", type=Path, metavar="FOLDER", help="In place of .reeval/exports/RUN.")
@reads_runs
def export(reader: Reader, run: str, out: Path | None) -> None:
    """Write each attempt of RUN as a trajectory.json in ATIF, the format that Harbor reads."""
    output, store, stored = reader.output, reader.archive.store, reader.archive.open(run)
    folder, written, lacking = out or store.home / "exports" / stored.id, [], 0
    try:
        for case, attempt in ((e, a) for e in stored.run.evals for a in e.attempts):
            if document := trajectory(stored, case, attempt):
                # Not the folder that the record names, which could be anywhere.
                path = folder / attempt_folder(case.id, attempt.cell, attempt.n) / "trajectory.json"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(document, indent=1))
                written.append(shown(path))
            else:
                lacking += bool(attempt.turns)
        if not out:
            store.create()
    except OSError as error:
        message = f"{shown(folder)} cannot be written: {error.strerror}. Pass another with --out."
        raise ReevalError(Code.CANNOT_WRITE, message) from None
    if not written:
        message = (
            f"run {stored.id} has no transcript: no agent ran, or its files were not recorded."
        )
        raise ReevalError(Code.BAD_RECORD, f"{message} Choose another: reeval history")
    if lacking:
        message = f"left out {plural(lacking, 'attempt')} with no transcript."
        output.warn(WarningCode.NO_TRANSCRIPT, message)
    output.data = {"run": stored.id, "format": "atif", "files": written}
    output.say(f"Wrote {plural(len(written), 'trajectory file')} in {shown(folder)}")
    output.say("To check one with Harbor: python -m harbor.utils.trajectory_validator FILE")
