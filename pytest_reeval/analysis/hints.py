"""What rules can tell of the evals themselves, with no model. Each gives one hint at most."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from pytest_reeval.analysis.recent_runs import RecentRuns
from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.text import one_line, plural
from pytest_reeval.history.stored import StoredRun
from pytest_reeval.results.arms import groups, tally_checks
from pytest_reeval.results.record import AttemptRecord, Cell, Eval, Hint
from pytest_reeval.results.statistics import runs_to_decide
from pytest_reeval.results.versions import changed_parts

FLAKY_ATTEMPTS = 6
NEVER_FAILS_RUNS = 5
NEVER_FAILS_ATTEMPTS = 20
"""The least that it takes to say so."""

MOST_TRANSCRIPTS = 20

# Not "connection refused": with no network, that comes from a port of the sandbox's own.
_NO_NETWORK = re.compile(
    r"network is unreachable|could not (?:resolve|translate) host|ENETUNREACH|EAI_AGAIN"
    r"|temporary failure in name resolution",
    re.IGNORECASE,
)

_Finding = tuple[Eval, str, str]
"""The eval, what there is to say of it, and the fix."""


@dataclass(frozen=True)
class _Rule:
    name: str
    find: Callable[[StoredRun, RecentRuns], Iterator[_Finding]]
    explains_a_failure: bool


def hints(stored: StoredRun, recent: RecentRuns, *, only_new: bool = False) -> list[Hint]:
    """With `only_new`, what was said lately is left out, unless it explains a failure."""
    given = []
    for rule in _RULES:
        found = list(rule.find(stored, recent))
        if only_new and not rule.explains_a_failure:
            found = [finding for finding in found if not _was_said(rule, finding[0], recent)]
        if found:
            first, text, fix = found[0]
            ids = list(dict.fromkeys(case.id for case, _, _ in found))
            others = len({case.group for case, _, _ in found}) - 1
            text = f"{first.group}: {text}" + f" (and {plural(others, 'more eval')})" * (others > 0)
            given.append(Hint(rule=rule.name, evals=ids, text=text, fix=fix))
    return given


def _was_said(rule: _Rule, case: Eval, recent: RecentRuns) -> bool:
    return any(
        hint.rule == rule.name and case.id in hint.evals
        for run, _ in recent.unchanged(case)
        for hint in run.hints
    )


def _raw_tcp(stored: StoredRun, recent: RecentRuns) -> Iterator[_Finding]:
    suspects = ((case, a) for case in stored.run.evals for a in _failed_behind_the_proxy(case))
    for case, attempt in islice(suspects, MOST_TRANSCRIPTS):
        if found := next(filter(None, map(_NO_NETWORK.search, _errors(stored, attempt))), None):
            yield (
                case,
                f'an attempt met "{found[0]}", and by default only HTTP(S) leaves the sandbox',
                'Point the client at HTTPS_PROXY or, for raw TCP, set reeval(egress="allow-all").',
            )


def _failed_behind_the_proxy(case: Eval) -> Iterable[AttemptRecord]:
    """One of each cell. The fake sandbox has this machine's network, whatever its policy."""
    isolated = {cell.key for cell in case.cells if cell.sandbox != "fake"}
    return {
        attempt.cell: attempt
        for attempt in case.attempts
        if attempt.error and attempt.cell in isolated
        if attempt.egress and attempt.egress.policy == "proxy"
    }.values()


def _errors(stored: StoredRun, attempt: AttemptRecord) -> Iterator[str]:
    yield attempt.error.message if attempt.error else ""
    yield from (check.message or "" for check in attempt.checks if check.status == "fail")
    with suppress(ReevalError):
        yield from (
            str(e.get("output")) for e in stored.transcript(attempt) if e.get("ok") is False
        )


def _flaky_check(stored: StoredRun, recent: RecentRuns) -> Iterator[_Finding]:
    for case in stored.run.evals:
        for cell in (cell for cell in case.cells if cell.gate.kind == "all" and cell.fail):
            now = [attempt for attempt in case.attempts if attempt.cell == cell.key]
            before = [
                attempt
                for _, old in recent.of(case)
                if any(_is_the_same(each, cell) for each in old.cells)
                for attempt in old.attempts
                if attempt.cell == cell.key
            ]
            reached, failed = tally_checks([*now, *before])
            for label in tally_checks(now)[1]:
                if FLAKY_ATTEMPTS <= reached[label] > failed[label]:
                    counts = f"{failed[label]:,} of {reached[label]:,} attempts"
                    yield (
                        case,
                        f'the check "{one_line(label, 60)}" is flaky: it failed in {counts}',
                        "If the check races, give c.exec retries. If the agent varies, gate on a "
                        'rate: reeval(gate={"pass_rate": 0.8}).',
                    )


def _is_the_same(old: Cell, new: Cell) -> bool:
    is_alike = (old.key, old.fingerprint.keys()) == (new.key, new.fingerprint.keys())
    return is_alike and not changed_parts(old.fingerprint, new.fingerprint)


def _too_few_runs(stored: StoredRun, recent: RecentRuns) -> Iterator[_Finding]:
    for cases in groups(stored.run.evals).values():
        variants = [cell for case in cases for cell in case.cells if cell.lift]
        if not variants:
            continue
        runs = max(cell.runs for cell in variants)
        needed = runs_to_decide(len(cases), comparisons=cases[0].comparisons)
        if runs < needed:
            text = f"with {plural(runs, 'run')} of each arm, no result could get a verdict"
            fix = f"Set reeval(runs={needed}) or more, or pass --reeval-runs={needed}."
            yield from ((case, text, fix) for case in cases)


def _check_never_fails(stored: StoredRun, recent: RecentRuns) -> Iterator[_Finding]:
    for cases in groups(stored.run.evals).values():
        earlier = [found for case in cases for found in recent.unchanged(case)]
        runs = 1 + len({run.run_id for run, _ in earlier})
        if runs < NEVER_FAILS_RUNS:
            continue
        now = [attempt for case in cases for attempt in case.attempts]
        reached, failed = tally_checks([*now, *(a for _, old in earlier for a in old.attempts)])
        for label in tally_checks(now)[0]:
            if reached[label] >= NEVER_FAILS_ATTEMPTS and not failed[label]:
                counts = f"{reached[label]:,} attempts over {runs} runs"
                text = f'the check "{one_line(label, 60)}" has not failed in {counts}'
                fix = 'To show that it can, add a profile("canary") and run: reeval validate'
                yield from ((case, text, fix) for case in cases)
                break


_RULES = (
    _Rule("proxy-only-egress", _raw_tcp, explains_a_failure=True),
    _Rule("flaky-check", _flaky_check, explains_a_failure=True),
    _Rule("too-few-runs", _too_few_runs, explains_a_failure=False),
    _Rule("check-never-fails", _check_never_fails, explains_a_failure=False),
)
