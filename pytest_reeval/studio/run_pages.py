"""The page of one run, and that of two runs compared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import get_args

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.history import comparison_text
from pytest_reeval.history.bases import default_bases
from pytest_reeval.history.comparison import compare
from pytest_reeval.history.rows import outline
from pytest_reeval.results.arms import Sample, arm_key, arms, samples
from pytest_reeval.results.record import AttemptRecord, Cell, Eval, Role, Run
from pytest_reeval.results.summary import Section, closing_remarks, sections, tallies, totals
from pytest_reeval.studio import paths
from pytest_reeval.studio.source import PageSource, View

BASES_OFFERED = 10


@dataclass(frozen=True)
class ArmRow:
    """A row of the summary, with the attempts behind it."""

    cell: Cell
    note: str
    samples: Mapping[str, Sample]
    """By the id of their case."""

    @property
    def attempts(self) -> list[AttemptRecord]:
        return [attempt for sample in self.samples.values() for attempt in sample.attempts]

    @property
    def telling(self) -> AttemptRecord | None:
        """The first attempt that went wrong, or else the first."""
        return min(self.attempts, key=lambda attempt: not attempt.error, default=None)

    @property
    def effort(self) -> dict[str, float | None]:
        """Medians, over the attempts that count."""
        counted = [attempt for attempt in self.attempts if attempt.counted]
        return {
            "ms": _median(attempt.agent_ms for attempt in counted),
            "tokens": _median(attempt.usage.total for attempt in counted if attempt.usage),
            "tools": _median(attempt.tool_calls for attempt in counted),
        }


def run_page(source: PageSource, run: str) -> View:
    stored = source.open(run)
    is_live, every = stored.state == "live", list(sections(stored.run))
    if not is_live:  # Or the evals would change places while they are read.
        every.sort(key=lambda section: not section.needs_attention)
    # The summary has the start of the analysis, and the page has all of it.
    closing = closing_remarks(stored.run.model_copy(update={"analysis": None}))
    blocks = [(section, _arms(section)) for section in every]
    columns = {(row.cell.harness, row.cell.role) for section in every for row in section.rows}
    roles = {
        harness: [role for role in (None, *get_args(Role)) if (harness, role) in columns]
        for harness in sorted({harness for harness, _ in columns})
    }
    folders = _folders(stored.run)
    values = {
        "stored": stored,
        "facts": outline(stored),
        "blocks": blocks,
        "roles": roles,
        "folders": folders,
        "by_folder": {attempt.folder: folders[attempt.id] for attempt in stored.run.attempts},
        "tallies": [] if is_live else list(tallies(every)),
        "totals": totals(stored.run),
        "closing": [] if is_live else list(closing),
        "is_live": is_live,
    }
    return View("run", values)


def comparison_page(source: PageSource, run: str, base: str | None = None) -> View:
    new = source.open(run)
    sql = "SELECT * FROM runs WHERE run < :head ORDER BY run DESC LIMIT :limit"
    earlier = source.archive.select(sql, head=new.id, limit=BASES_OFFERED)
    values: dict[str, object] = {"head": new, "earlier": earlier}
    try:
        bases = [source.open(base)] if base else default_bases(source.archive, new)
    except ReevalError as error:
        if base or error.code not in (Code.NO_SUCH_RUN, Code.BAD_RECORD):
            raise
        problem = error.message if error.code is Code.BAD_RECORD else None
        return View("comparison", values | {"base": None, "problem": problem})
    old, *further = (each.run for each in bases)
    found = compare(old, new.run, further, source.archive.store.root)
    values |= {
        "base": bases[0],
        "bases": bases,
        "verdict": found.verdict,
        "headline": comparison_text.HEADLINES[found.verdict],
        "totals": comparison_text.totals(found),
        "changes": [
            (change, list(comparison_text.notes(change, found)))
            for change in comparison_text.listed(found, in_full=True)
        ],
        "sides": {
            each.id: (_samples(each.run.evals), _folders(each.run)) for each in (*bases, new)
        },
    }
    return View("comparison", values)


def _arms(section: Section) -> list[ArmRow]:
    by_cell = {arm_key(arm[0].cell): {s.case.id: s for s in arm} for arm in arms(section.cases)}
    return [ArmRow(row.cell, row.note, by_cell.get(arm_key(row.cell), {})) for row in section.rows]


def _samples(evals: Iterable[Eval]) -> dict[tuple[str, str], Sample]:
    found = (sample for case in evals for sample in samples([case]))
    return {(sample.case.id, sample.cell.key): sample for sample in found}


def _folders(run: Run) -> dict[str, str]:
    return {a.id: paths.attempt(run.run_id, case, a) for case in run.evals for a in case.attempts}


def _median(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return median(measured) if measured else None
