"""`reeval compare`."""

from __future__ import annotations

import click

from pytest_reeval.cli.reader import Reader, reads_runs
from pytest_reeval.history import comparison
from pytest_reeval.history.archive import Archive
from pytest_reeval.history.comparison_text import as_markdown, for_terminal
from pytest_reeval.results.record import PROOFS
from pytest_reeval.spec.errors import Code, Exit, ReevalError, WarningCode

_REFUSALS = {"incomplete": Code.RUN_INCOMPLETE, "nothing compared": Code.NOTHING_COMPARED}
_NEXT_STEPS = {
    "pass": "To make the head a base for others: reeval record {head}",
    "fail": "To see why: reeval show {head}",
    "infra error": "To see why: reeval show {head}",
    "incomplete": "To see how far it came: reeval status {head}",
    "nothing compared": "Name two runs of the same evals and harness: see reeval history",
}


@click.command()
@click.argument("base", required=False)
@click.argument("head", required=False)
@click.option("--fail-on-regression", is_flag=True, help="Exit with 0 only on a clean verdict.")
@click.option("--md", is_flag=True, help="Print Markdown, for a pull request's comment.")
@click.option("-v", "--verbose", is_flag=True, help="List the cells that did not change too.")
@reads_runs
def compare(
    reader: Reader,
    base: str | None,
    head: str | None,
    fail_on_regression: bool,
    md: bool,
    verbose: bool,
) -> int:
    """Say which evals regressed or were fixed from BASE to HEAD, and what changed in them.

    HEAD is the latest run, other than those of `reeval validate`. BASE is the recorded run on the
    nearest commit before it, or else the complete run before it. Either can be latest~N, the
    start of a run's id, or a git SHA.
    """
    output, archive = reader.output, reader.archive
    new = archive.open(head or _latest_measurement(archive))
    old = archive.open(base) if base else archive.base_for(new)
    if old.id == new.id:
        message = f"the base and the head are both {new.id}. Name two runs: see reeval history"
        raise ReevalError(Code.NOTHING_COMPARED, message)
    for stored in (old, new):
        if stored.state != "complete":
            message = f"run {stored.id} is not complete ({stored.state})."
            output.warn(WarningCode.RUN_INCOMPLETE, message)
    found = comparison.compare(old.run, new.run)
    output.data = found.model_dump(mode="json")
    if md:
        output.say(as_markdown(found, in_full=verbose))
    else:
        output.lines(for_terminal(found, in_full=verbose))
        output.say(_NEXT_STEPS[found.verdict].format(head=new.id))
    if not fail_on_regression:
        return Exit.OK
    if code := _REFUSALS.get(found.verdict):
        raise ReevalError(code, f"there is no verdict ({found.verdict}), and that is not a pass.")
    return {"pass": Exit.OK, "fail": Exit.FAILED, "infra error": Exit.INFRA}[found.verdict]


def _latest_measurement(archive: Archive) -> str:
    """A run of oracles and canaries says nothing of the agent, so it must not stand in for one."""
    runs = archive.select("SELECT run, profile FROM runs ORDER BY run DESC")
    return next((row["run"] for row in runs if row["profile"] not in PROOFS), "latest")
