"""A run in numbered pieces that can be cited: facts that were measured, and evidence."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from pytest_reeval.analysis.hints import hints
from pytest_reeval.analysis.recent_runs import RecentRuns
from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.text import one_line, percent, printable, shorten
from pytest_reeval.history.stored import StoredRun
from pytest_reeval.results.record import AttemptRecord, Eval, Recorded
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.results.remarks import Remark, headline
from pytest_reeval.results.summary import Section, sections
from pytest_reeval.results.versions import changed_parts

MAX_CHARACTERS = 60_000
"""About 20,000 tokens, of which the facts may take a third."""

MAX_ENTRY = 1_500
LAST_STEPS = 12


class DigestEntry(Recorded):
    id: str
    about: str
    text: str
    attempt: str | None = None

    def __str__(self) -> str:
        return f"{self.about}: {self.text}"


class Digest(Recorded):
    run: str
    facts: list[DigestEntry]
    evidence: list[DigestEntry]
    truncated: bool
    """Whether something was left out. What needs attention is the last to be."""


@dataclass(frozen=True)
class _Piece:
    about: str
    text: str
    attempt: str | None = None


def digest_of(stored: StoredRun, recent: RecentRuns, redactor: Redactor) -> Digest:
    every = sorted(sections(stored.run), key=lambda s: (s.tone != "bad", not s.needs_attention))
    facts = chain(
        _of_the_run(stored, recent), *(_of_the_eval(section, recent) for section in every)
    )
    # By turns, so that one eval's many failures leave room for the others'.
    examples = filter(None, chain(*zip_longest(*map(_examples, every))))
    evidence = (piece for example in examples for piece in _of_the_attempt(stored, *example))
    first, lacks_facts = _numbered("F", facts, redactor, MAX_CHARACTERS // 3)
    second, lacks_evidence = _numbered("E", evidence, redactor, 2 * MAX_CHARACTERS // 3)
    return Digest(
        run=stored.id, facts=first, evidence=second, truncated=lacks_facts or lacks_evidence
    )


def _numbered(
    letter: str, pieces: Iterable[_Piece], redactor: Redactor, room: int
) -> tuple[list[DigestEntry], bool]:
    """Those that fit, and whether any did not."""
    entries: list[DigestEntry] = []
    for piece in (piece for piece in pieces if piece.text.strip()):
        text = printable(shorten(redactor.text(piece.text).strip(), MAX_ENTRY))
        entry = DigestEntry(
            id=f"{letter}{len(entries) + 1}",
            about=one_line(redactor.text(piece.about), 300),
            text=text.replace("\n", " ") if letter == "F" else text,
            attempt=piece.attempt,
        )
        room -= len(f"[{entry.id}] {entry}\n")
        if room < 0:
            return entries, True
        entries.append(entry)
    return entries, False


def _of_the_run(stored: StoredRun, recent: RecentRuns) -> Iterator[_Piece]:
    run, total = stored.run, stored.run.summary
    counts = f"{total.passed} passed, {total.fail} failed, {total.infra_error} met an infra error"
    yield _Piece("the run", f"of {total.attempts} attempts, {counts}, {total.skipped} were skipped")
    if run.status != "complete":
        yield _Piece("the run", f"cut short: {run.stop_reason or 'it was interrupted'}")
    yield from (_Piece("a hint", f"{hint.text}. {hint.fix}") for hint in hints(stored, recent))
    yield from (_Piece("a note", note) for note in run.notes[:5])


def _of_the_eval(section: Section, recent: RecentRuns) -> Iterator[_Piece]:
    yield _Piece(section.title, f"its outcome is {section.word}")
    for row in section.rows:
        cell = row.cell
        rate = "" if cell.pass_rate is None else f" ({percent(cell.pass_rate)})"
        text = f"{cell.passed} of {cell.counted} attempts passed{rate}"
        yield _Piece(f"{section.id}, {cell.name}", text + f"; {row.note}" * bool(row.note))
    yield from (_Piece(section.id, text) for text in _flattened(section.remarks))
    for case in section.cases[:5]:
        yield from _last_time(case, recent)


def _flattened(remarks: Sequence[Remark], under: str = "") -> Iterator[str]:
    for remark in remarks:
        yield under + remark.text + f": {'; '.join(remark.items)}" * bool(remark.items)
        yield from _flattened(remark.details, f"{remark.text.partition(':')[0]}; ")


def _last_time(case: Eval, recent: RecentRuns) -> Iterator[_Piece]:
    for cell in (cell for cell in case.cells if cell.counted):
        earlier = (c for _, old in recent.of(case) for c in old.cells if c.key == cell.key)
        old = next((each for each in earlier if each.counted), None)
        if old and old.pass_rate != cell.pass_rate:
            changed = changed_parts(old.fingerprint, cell.fingerprint)
            yield _Piece(
                f"{case.id}, {cell.name}",
                f"{cell.passed} of {cell.counted} passed now, and {old.passed} of {old.counted} "
                f"the last time; changed since: {', '.join(changed) or 'nothing that is recorded'}",
            )


def _examples(section: Section) -> list[tuple[Eval, AttemptRecord]]:
    """An attempt for each way in which an arm failed and, to set against them, one that passed."""
    failed: dict[object, tuple[Eval, AttemptRecord]] = {}
    for case in section.cases:
        for attempt in case.attempts:
            if attempt.error:
                failed.setdefault((attempt.cell, headline(attempt.error.message)), (case, attempt))
    if not failed:
        return []
    first, *others = failed.values()
    passed = [(first[0], attempt) for attempt in first[0].attempts if attempt.outcome == "pass"]
    return [first, *passed[-1:], *others]


def _of_the_attempt(stored: StoredRun, case: Eval, attempt: AttemptRecord) -> Iterator[_Piece]:
    parts = {
        "error": attempt.error.message if attempt.error else "",
        "task": "\n\n".join(turn.prompt for turn in attempt.turns),
        "final message": attempt.turns[-1].text if attempt.turns else "",
        "judge": "\n".join(
            f"{each.question} Scored {each.score:g}, needs {each.threshold:g}. {each.reason}"
            for each in attempt.judgements
        ),
        "blocked hosts": ", ".join(attempt.egress.blocked) if attempt.egress else "",
    }
    with suppress(ReevalError):
        calls = [event for event in stored.transcript(attempt) if event.get("type") == "tool"]
        parts["last tool calls"] = "\n".join(map(_step, calls[-LAST_STEPS:]))
        diff = stored.read(f"{attempt.folder}/diff.patch") or b""
        parts["diff"] = diff.decode(errors="replace")
    who = f"{case.id}, {attempt.cell}, attempt {attempt.n} ({attempt.outcome})"
    yield from (_Piece(f"{who}, {name}", text, attempt.id) for name, text in parts.items())


def _step(call: dict[str, Any]) -> str:
    step = one_line(f"{call.get('tool')} {json.dumps(call.get('input'), ensure_ascii=False)}", 160)
    ending = one_line(str(call.get("output"))[-200:])
    return f"{step} FAILED: {ending}" if call.get("ok") is False else step
