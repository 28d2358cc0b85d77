"""`reeval export`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from pytest_reeval.cli.project_runs import ProjectRuns, reads_runs
from pytest_reeval.common.errors import Code, ReevalError, WarningCode
from pytest_reeval.common.text import plural, shown
from pytest_reeval.history.atif import trajectory
from pytest_reeval.results.store import attempt_folder, writing


@click.command()
@click.argument("run", default="latest")
@click.option("--out", type=Path, metavar="FOLDER", help="In place of .reeval/exports/RUN.")
@reads_runs
def export(reader: ProjectRuns, run: str, out: Path | None) -> None:
    """Write each attempt of RUN as a trajectory.json in ATIF, the format that Harbor reads."""
    output, store, stored = reader.output, reader.archive.store, reader.archive.open(run)
    folder, written, lacking = out or store.home / "exports" / stored.id, [], 0
    with writing(folder, "Pass another --out."):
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
