"""`reeval show`, `reeval status` and `reeval history`."""

from __future__ import annotations

import shutil
from datetime import UTC, datetime
from typing import Any

import click
from pydantic.alias_generators import to_camel

from pytest_reeval.cli.advice import next_steps
from pytest_reeval.cli.archive import Reader, reads_runs
from pytest_reeval.history.rows import outline
from pytest_reeval.history.stored import StoredRun
from pytest_reeval.results.render import as_markdown, for_terminal
from pytest_reeval.results.summary import totals
from pytest_reeval.spec.errors import Code, ReevalError, WarningCode
from pytest_reeval.spec.text import dollars, one_line, plural, shown
from pytest_reeval.spec.values import show_seconds

_MARKS = {"pass": ".", "fail": "F", "infra_error": "E", "skipped": "s"}
_TONES = {"pass": "good", "fail": "bad", "infra_error": "warning"}
_LEGEND = ". pass   F fail   E infra error   s skipped   - not run   | its fingerprint changed"


@click.command()
@click.argument("run", default="latest")
@click.option("--md", is_flag=True, help="Print Markdown.")
@click.option("-v", "--verbose", is_flag=True, help="Print every eval in full, however many.")
@reads_runs
def show(reader: Reader, run: str, md: bool, verbose: bool) -> None:
    """Print a run's summary again or, with --json, its record.

    RUN is latest, latest~N, the start of a run's id, or a git SHA.
    """
    output, stored = reader.output, reader.archive.open(run)
    if not stored.run.ended_at:
        message = f"run {stored.id} is {stored.state}, so these are the attempts that it finished."
        output.warn(WarningCode.RUN_INCOMPLETE, message)
    if output.as_json:
        output.data = stored.run.model_dump(mode="json")
    elif md:
        output.say(as_markdown(stored.run))
    else:
        output.say(f"{_heading(stored)}\n")
        width = max(40, shutil.get_terminal_size().columns)
        output.lines(for_terminal(stored.run, width, in_full=verbose))
        output.say(f"Its files are in {shown(stored.folder)}\n{_next_steps(reader, stored)}")


@click.command()
@click.argument("run", default="latest")
@reads_runs
def status(reader: Reader, run: str) -> None:
    """Say whether a run is live, killed or ended, and how far it has come."""
    output, stored = reader.output, reader.archive.open(run)
    facts = outline(stored)
    output.data = _camel({"run": stored.id} | facts)
    until = datetime.now(UTC) if stored.state == "live" else stored.run.ended_at
    took = f" in {show_seconds((until - stored.run.started_at).total_seconds())}" if until else ""
    output.say(_heading(stored))
    output.say(f"{stored.state}: {facts['attempts']} of {facts['planned']} attempts ended{took}")
    output.say(totals(stored.run))
    output.say(_next_steps(reader, stored))


@click.command()
@click.argument("filter", default="")
@click.option("--limit", default=20, type=click.IntRange(1, 10**9), help="Runs to show (20).")
@reads_runs
def history(reader: Reader, filter: str, limit: int) -> None:
    """List the last runs, and how each eval with FILTER in its id did in them."""
    output, archive = reader.output, reader.archive
    runs = archive.runs(limit, filter)
    if filter and not runs:
        message = f'no run has an eval with "{one_line(filter)}" in its id. See: reeval history'
        raise ReevalError(Code.NO_SUCH_RUN, message)
    evals = archive.outcomes(runs[-1]["run"], filter) if runs else {}
    output.data = {
        "runs": list(map(_camel, runs)),
        "evals": [{"id": id, "runs": outcomes} for id, outcomes in evals.items()],
    }
    if not runs:
        output.say(f"There is no run in {archive.store.root} yet. Make one with: reeval run")
        return
    for run in runs:
        output.say(_line(run), "bad" if run["failed_evals"] else "plain")
    output.say(f"\nOldest run first:   {_LEGEND}")
    ids = [run["run"] for run in reversed(runs)]
    drifted = {each["run"] for outcomes in evals.values() for each in outcomes if each["drift"]}
    for id, outcomes in evals.items():
        by_run = {each["run"]: each for each in outcomes}
        strip = "".join(_mark(by_run.get(run), run in drifted) for run in ids)
        output.say(f"{strip}  {one_line(id)}", _TONES.get(outcomes[-1]["outcome"], "plain"))
    output.say("\nNext: reeval show RUN, or reeval compare BASE HEAD")


def _heading(stored: StoredRun) -> str:
    run = stored.run
    facts = [
        f"on {run.git_branch}" if run.git_branch else "",
        "with uncommitted changes" if run.git_dirty else "",
        f"profile {run.profile}" if run.profile else "",
    ]
    return one_line(", ".join(fact for fact in (f"Run {stored.id}", *facts) if fact))


def _next_steps(reader: Reader, stored: StoredRun) -> str:
    archive = reader.archive
    return "\n".join(next_steps(stored.run, stored.state, archive.store, archive.history))


def _line(run: dict[str, Any]) -> str:
    facts = [
        f"{run['passed']} of {run['planned']} passed",
        f"{plural(run['failed_evals'], 'eval')} failed" if run["failed_evals"] else "",
        plural(run["infra_errors"], "infra error") if run["infra_errors"] else "",
        dollars(run["cost_usd"]) if run["cost_usd"] else "",
        run["state"] if run["state"] != "complete" else "",
        f"on {run['git_branch']}" if run["git_branch"] else "",
        f"profile {run['profile']}" if run["profile"] else "",
        "recorded" if run["recorded"] else "",
    ]
    return f"{run['run']}  {one_line(', '.join(fact for fact in facts if fact))}"


def _mark(outcome: dict[str, Any] | None, leave_room: bool) -> str:
    before = "|" if outcome and outcome["drift"] else " " * leave_room
    return before + (_MARKS[outcome["outcome"]] if outcome else "-")


def _camel(row: dict[str, Any]) -> dict[str, object]:
    """SQLite has no booleans."""
    flags = {key: bool(row[key]) for key in ("recorded", "git_dirty") if row.get(key) is not None}
    return {to_camel(key): value for key, value in (row | flags).items()}
