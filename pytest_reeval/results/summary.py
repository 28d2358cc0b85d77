"""What a run came to, in words: the content of the terminal's summary and of summary.md."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_reeval.results.arms import groups
from pytest_reeval.results.record import Answers, Cell, CheckContrast, Eval, Lift, Run
from pytest_reeval.spec.text import dollars, one_line, plural
from pytest_reeval.spec.values import show_seconds

Tone = Literal["good", "bad", "warning", "plain"]

MOST_LISTED = 4

_OUTCOMES: dict[str, tuple[str, Tone]] = {
    "pass": ("pass", "good"),
    "fail": ("fail", "bad"),
    "infra_error": ("infra error", "warning"),
    "skipped": ("skipped", "plain"),
}
_VERDICTS: dict[str, Tone] = {"helped": "good", "made it worse": "bad", "can't tell yet": "warning"}
_EFFORTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "agentMs": ("time", lambda ms: show_seconds(ms / 1000)),
    "tokens": ("tokens", "{:,.0f}".format),
    "costUsd": ("cost", dollars),
    "toolCalls": ("tool calls", "{:g}".format),
}


@dataclass(frozen=True)
class Remark:
    text: str
    tone: Tone = "plain"
    details: Sequence[Remark] = ()


@dataclass(frozen=True)
class Section:
    """One eval, with all of its pooled cases."""

    id: str
    word: str
    tone: Tone
    cases: int = 1
    rows: Sequence[Sequence[str]] = ()
    """For each cell: its name, passes, rate, cost, and what else there is to say."""

    remarks: Sequence[Remark] = field(default_factory=list)


def sections(run: Run) -> Iterator[Section]:
    families = {family.id: family for family in run.families}
    for id, cases in groups(run.evals).items():
        scored = families[id] if len(cases) > 1 else cases[0]
        word, tone = _OUTCOMES[scored.outcome]
        remarks = [*_lifts(scored.cells, cases), *_failures(cases), *_skips(cases)]
        remarks += [_answers(case, answers) for case in cases for answers in case.answers]
        if run.profile == "validate" and scored.outcome in ("pass", "fail"):
            word, tone = _soundness(cases[0], remarks)
        elif any(a.skip and a.skip.cause == "todo" for a in cases[0].attempts):
            word = "todo"
        rows = [_row(cell) for cell in scored.cells]
        yield Section(scored.id, word, tone, len(cases), rows, remarks)


def totals(run: Run) -> str:
    summary = run.summary
    excused = sum(c.fail for e in run.evals for c in e.cells if c.outcome == "pass")
    failed = f"{summary.fail:,} failed"
    if excused:
        failed += f" ({'all' if excused == summary.fail else excused} tolerated)"
    counts = {
        f"{summary.passed:,} passed": summary.passed,
        failed: summary.fail,
        plural(summary.infra_error, "infra error"): summary.infra_error,
        f"{summary.skipped:,} skipped": summary.skipped,
    }
    line = f"{plural(summary.evals, 'eval')}, {plural(summary.attempts, 'attempt')}"
    if said := ", ".join(text for text, count in counts.items() if count):
        line += f": {said}"
    return line if summary.cost_usd is None else f"{line}; {dollars(summary.cost_usd)}"


def closing_remarks(run: Run) -> Iterator[Remark]:
    yield from (Remark(f"note: {note}", "warning") for note in run.notes)
    if run.status != "complete":
        yield Remark(f"The run was cut short: {run.stop_reason or 'it was interrupted'}", "bad")


def _row(cell: Cell) -> list[str]:
    name = cell.harness + (f" / {cell.environment}" if cell.environment else "")
    extras = {
        "control": cell.role == "control",
        "must fail": cell.gate.kind == "must_fail",
        f"needs {(cell.gate.pass_rate or 0) * 100:g}%": cell.gate.pass_rate,
        f"{cell.selected} of {cell.runs} runs": cell.partial and cell.selected < cell.runs,
        plural(cell.infra_error, "infra error"): cell.infra_error,
        f"{cell.skipped} skipped": cell.skipped and cell.skipped < cell.attempts,
    }
    return [
        name,
        f"{cell.passed}/{cell.counted}" if cell.counted else "-",
        "" if cell.pass_rate is None else f"{cell.pass_rate:.0%}",
        dollars(cell.cost_usd) if cell.cost_usd else "",
        ", ".join(text for text, applies in extras.items() if applies),
    ]


def _lifts(cells: Sequence[Cell], cases: Sequence[Eval]) -> Iterator[Remark]:
    variants = [cell for cell in cells if cell.role == "variant"]
    if not variants and any(cell.role == "control" and cell.counted for cell in cells):
        yield Remark("no lift was measured: no variant was selected", "warning")
    for cell in variants:
        name = cell.environment or ""
        if len({each.harness for each in cells}) > 1:
            name += f" on {cell.harness}"
        if cell.lift:
            yield _lift(name, cell, cell.lift, cases)
        elif cell.skipped < cell.attempts:
            yield Remark(f"no lift was measured for {name}: {_why_no_lift(cell, cells)}", "warning")


def _why_no_lift(variant: Cell, cells: Sequence[Cell]) -> str:
    controls = [c for c in cells if c.role == "control" and c.harness == variant.harness]
    if not controls:
        return "its control was not selected"
    if variant.partial or controls[0].partial:
        return "only some of the runs were selected"
    return "one of the arms has no attempt that counts"


def _lift(name: str, cell: Cell, lift: Lift, cases: Sequence[Eval]) -> Remark:
    size = f"{lift.points:+.0f} points (95% interval {lift.interval.lo:+.0f} to "
    size += f"{lift.interval.hi:+.0f})"
    undecided = lift.verdict == "can't tell yet"
    details = []
    if lift.runs_to_settle:
        details.append(f"about {lift.runs_to_settle:,} runs of each arm would settle it")
    if lift.method == "confidence-sequence":
        details.append(f"decided early, on {plural(lift.variant.counted, 'attempt')} of each arm")
    details.append(f"differs by: {', '.join(cell.differences) or 'nothing but its name'}")
    details += _contrasts(lift.checks)
    if worse := _worse_cases(cell, cases):
        details.append(f"lower on {len(worse)} of {len(cases)} cases: {_some(worse)}")
    for key, effort in lift.effort.items():
        what, show = _EFFORTS[key]
        # A scripted agent's few milliseconds differ reliably, and matter to nobody.
        trivial = key == "agentMs" and abs(effort.variant - effort.control) < 1000
        if effort.verdict != "can't tell yet" and not trivial:
            details.append(f"median {what}: {show(effort.control)} -> {show(effort.variant)}")
    flags = cell.flags + ["too little was selected to gate on the lift"] * cell.lift_ungated
    return Remark(
        f"{name}: {lift.verdict}, {size}" if undecided else f"{name} {lift.verdict}: {size}",
        _VERDICTS[lift.verdict],
        [*map(Remark, details), *(Remark(flag, "warning") for flag in flags)],
    )


def _contrasts(checks: Sequence[CheckContrast]) -> Iterator[str]:
    def counts(check: CheckContrast) -> str:
        sides = (f"{side.passed}/{side.counted}" for side in (check.control, check.variant))
        return f" ({' -> '.join(sides)})" if check.kind in ("discriminates", "mixed") else ""

    for kind, heading in {
        "discriminates": "told the arms apart",
        "mixed": "mixed",
        "both-pass": "passed on both sides",
        "both-fail": "failed on both sides",
    }.items():
        if labels := [one_line(c.label, 60) + counts(c) for c in checks if c.kind == kind]:
            yield f"{heading}: {_some(labels, '; ')}"


def _worse_cases(variant: Cell, cases: Sequence[Eval]) -> list[str]:
    return [
        case.case or case.id
        for case in cases
        for cell in case.cells
        if len(cases) > 1
        and (cell.harness, cell.environment) == (variant.harness, variant.environment)
        and cell.lift
        and cell.lift.points < 0
    ]


def _failures(cases: Sequence[Eval]) -> Iterator[Remark]:
    gates = dict.fromkeys(cell.gate_failure for case in cases for cell in case.cells)
    for failure in list(filter(None, gates))[:MOST_LISTED]:
        yield Remark(f"gate failed: {failure}", "bad")
    failed = [case.case or case.id for case in cases if case.outcome == "fail"]
    if len(cases) > 1 and 0 < len(failed) < len(cases):
        yield Remark(f"{len(failed)} of {len(cases)} cases failed: {_some(failed)}", "bad")
    causes: Counter[tuple[str, Tone]] = Counter()
    for case in cases:
        failing = {cell.key for cell in case.cells if cell.outcome == "fail"}
        for attempt in case.attempts:
            error = attempt.error
            if error and error.kind == "infra":
                causes[f"infra error: {_headline(error.message)}", "warning"] += 1
            elif error and error.kind == "eval":
                causes[f"mistake in the eval: {_headline(error.message)}", "bad"] += 1
            elif error and attempt.cell in failing:
                causes[f"failed: {_headline(error.message)}", "bad"] += 1
    for (cause, tone), count in causes.most_common(MOST_LISTED):
        yield Remark(cause + f" (x{count})" * (count > 1), tone)


def _skips(cases: Sequence[Eval]) -> Iterator[Remark]:
    skips = (attempt.skip for case in cases for attempt in case.attempts)
    reasons = dict.fromkeys(
        skip.reason for skip in skips if skip and skip.cause in ("skip", "todo")
    )
    yield from (Remark(one_line(why)) for why in list(reasons)[:MOST_LISTED] if why != "todo")


def _soundness(case: Eval, remarks: list[Remark]) -> tuple[str, Tone]:
    for cell in case.cells:
        if cell.outcome == "fail" and cell.counted:
            problems = {"oracle": "its oracle fails", "idle": "an agent that does nothing passes"}
            problem = problems.get(cell.role or "", f"the cheat {cell.harness} passes")
            remarks.append(
                Remark(problem + f" in {cell.environment}" * bool(cell.environment), "bad")
            )
    if case.outcome == "fail":
        return "unsound", "bad"
    proven = {cell.role for cell in case.cells if cell.counted}
    if "oracle" in proven and all(cell.counted for cell in case.cells):
        return "sound", "good"
    if not any(cell.role == "oracle" for cell in case.cells):
        remarks.append(Remark('nothing shows that it can pass: add profile("oracle", harness=...)'))
    return "unproven", "warning"


def _answers(case: Eval, answers: Answers) -> Remark:
    cells = {attempt.id: attempt.cell for attempt in case.attempts}
    counts: dict[str, Counter[str]] = {}
    for reply in answers.replies:
        who = " vs ".join(cells[id].rpartition("/")[0].removesuffix("/-") for id in reply.attempts)
        counts.setdefault(who, Counter())[one_line(reply.answer, 100)] += 1
    details = [
        Remark(f"{who}: {_some([f'{answer} (x{n})' for answer, n in found.most_common()], '; ')}")
        for who, found in counts.items()
    ]
    if answers.error:
        details.append(Remark(_headline(answers.error), "warning"))
    asked = f"asked{f' of {case.case}' if case.case else ''}: {one_line(answers.question)}"
    return Remark(asked, details=details)


def _headline(message: str) -> str:
    return one_line(message.strip().partition("\n")[0], 300)


def _some(names: Sequence[str], separator: str = ", ") -> str:
    more = len(names) - MOST_LISTED
    return separator.join(names[:MOST_LISTED]) + f" and {more} more" * (more > 0)
