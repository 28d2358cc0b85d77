"""The attempts of an eval, sorted into cases and arms."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_reeval.results.record import AttemptRecord, Cell, Eval
from pytest_reeval.results.statistics import Tally


@dataclass(frozen=True)
class Sample:
    """One cell of one case, with its attempts and, for a variant, its control."""

    case: Eval
    cell: Cell
    attempts: Sequence[AttemptRecord]
    control: Sample | None = None

    @property
    def is_comparable(self) -> bool:
        return self.control is not None and not self.cell.partial and not self.control.cell.partial

    @property
    def has_doubt(self) -> bool:
        return any(a.doubt for a in self.attempts) or bool(self.control and self.control.has_doubt)

    @property
    def worse_comparisons(self) -> int:
        """Among how many tests a variant must be found worse, for that to be acted on."""
        return max(self.case.comparisons, self.cell.gate.shared_by)

    def assuming(self, *, passes: bool) -> Sample:
        """As if its doubtful attempts had all passed or all failed, and its control's had not."""
        update = {"outcome": "pass" if passes else "fail", "error": None, "skip": None}
        attempts = [a.model_copy(update=update) if a.doubt else a for a in self.attempts]
        control = self.control and self.control.assuming(passes=not passes)
        return Sample(self.case, self.cell, attempts, control)

    @property
    def was_cut_short(self) -> bool:
        cut = any(a.skip and a.skip.cuts_short for a in self.attempts)
        return cut or len(self.attempts) < self.cell.selected


def both_ways(arm: Sequence[Sample]) -> list[Sequence[Sample]]:
    """The arm at its worst and at its best, or only itself if nothing is in doubt."""
    if not any(sample.has_doubt for sample in arm):
        return [arm]
    return [[sample.assuming(passes=passes) for sample in arm] for passes in (False, True)]


def tally(attempts: Iterable[AttemptRecord]) -> Tally:
    outcomes = [attempt.outcome for attempt in attempts if attempt.counted]
    return Tally(outcomes.count("pass"), len(outcomes))


def bounds(attempts: Sequence[AttemptRecord]) -> tuple[Tally, Tally]:
    """The tally if every doubtful attempt was a failure, and if every one would have passed."""
    passed, counted = tally(attempts)
    doubtful = sum(attempt.doubt is not None for attempt in attempts)
    return Tally(passed, counted + doubtful), Tally(passed + doubtful, counted + doubtful)


def other_models(attempts: Iterable[AttemptRecord]) -> dict[str, int]:
    found = Counter(name for a in attempts if a.counted or a.doubt for name in a.other_models)
    return dict(sorted(found.items()))


def is_mixed(*sides: Sequence[AttemptRecord]) -> bool:
    """Whether another model did a part of the work. If it did all of it, like meets like."""
    attempts = [attempt for side in sides for attempt in side if attempt.counted or attempt.doubt]
    if not any(attempt.other_models for attempt in attempts):
        return False
    # Earlier releases kept only the last model of each turn.
    names = (a.models or [turn.model for turn in a.turns if turn.model] for a in attempts)
    return len(set().union(*names)) > 1


def tally_checks(attempts: Iterable[AttemptRecord]) -> tuple[Counter[str], Counter[str]]:
    """By a check's label: how many attempts reached it, and how many failed it."""
    reached, failed = Counter[str](), Counter[str]()
    for checks in (attempt.checks for attempt in attempts if attempt.counted):
        reached.update({check.label: 1 for check in checks if check.status != "caught"})
        failed.update({check.label: 1 for check in checks if check.status == "fail"})
    return reached, failed


def groups(evals: Iterable[Eval]) -> dict[str, list[Eval]]:
    """The evals that are scored together: the cases of one test function, unless they opt out."""
    found = defaultdict(list)
    for each in evals:
        found[each.group if each.pool else each.id].append(each)
    return found


def arms(cases: Sequence[Eval]) -> list[list[Sample]]:
    """Each arm's samples, one per case."""
    found = defaultdict(list)
    for case in cases:
        attempts = defaultdict(list)
        # By number, so that the order in which they ended decides nothing.
        for attempt in sorted(case.attempts, key=lambda attempt: attempt.n):
            attempts[attempt.cell].append(attempt)
        controls: dict[str, Sample] = {}
        for cell in case.cells:
            control = controls.get(cell.harness) if cell.role == "variant" else None
            sample = Sample(case, cell, attempts[cell.key], control)
            if cell.role == "control":
                controls[cell.harness] = sample
            found[arm_key(cell)].append(sample)
    return list(found.values())


def samples(cases: Sequence[Eval]) -> list[Sample]:
    return [sample for arm in arms(cases) for sample in arm]


def arm_key(cell: Cell) -> tuple[str, str | None, str | None]:
    """Controls are one arm, whatever each case calls its own."""
    return cell.harness, cell.role, None if cell.role in ("control", None) else cell.environment
