"""Applying the gates to attempts as they end, and stopping a compare once it is decided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytest_reeval.results.arms import arms, groups
from pytest_reeval.results.gates import (
    Ruling,
    deferred_rulings,
    fit_to_selection,
    is_deferred,
    ruling_for,
    share_not_worse,
)
from pytest_reeval.results.lift import last_round
from pytest_reeval.results.record import AttemptRecord, Cell, Eval
from pytest_reeval.results.scoring import score
from pytest_reeval.run.run_plan import RunPlan


class GateTracker:
    """Holds back each attempt whose gate needs other attempts, until those have ended."""

    def __init__(self, plan: RunPlan) -> None:
        self._plan = plan
        self._groups = groups(plan.evals)
        self._evals = {case.id: case for case in plan.evals}
        self._group_of = {case.id: name for name, cases in self._groups.items() for case in cases}
        self._cells = {(case.id, cell.key): cell for case in plan.evals for cell in case.cells}
        attempts = plan.attempts.values()
        self._left = Counter(self._group_of[id] for id, _, _ in attempts)
        self._left_in_round = Counter((self._group_of[id], n) for id, _, n in attempts)
        self._held: dict[str, set[str]] = {}

        self._last_round: dict[tuple[str, str], int] = {}
        """The round that decided the compare, for each cell whose compare is decided."""

        for cases in self._groups.values():
            fit_to_selection(cases)
        self._not_worse = {
            self._group_of[id]: None for (id, _), cell in self._cells.items() if cell.gate.not_worse
        }
        """The evals with a `not_worse` gate. They are decided together, when the last has ended."""

        self._not_worse_left = len(self._not_worse)
        share_not_worse(self._groups[name] for name in self._not_worse)

    @property
    def is_complete(self) -> bool:
        return not self._left.total()

    def case(self, id: str) -> Eval:
        return self._evals[self._plan.attempts[id][0]]

    def cell(self, id: str) -> Cell | None:
        return self._cells.get(self._plan.attempts[id][:2])

    def is_decided(self, id: str) -> bool:
        """Return whether early stopping has made this attempt needless."""
        eval_id, key, n = self._plan.attempts[id]
        return n > self._last_round.get((eval_id, key), n)

    def add(self, attempt: AttemptRecord) -> Iterator[Ruling]:
        """Add an attempt to the record, and yield the rulings that can now be made."""
        case, cell = self.case(attempt.id), self.cell(attempt.id)
        group = self._group_of[case.id]
        case.attempts.append(attempt)
        self._left[group] -= 1
        self._left_in_round[group, attempt.n] -= 1
        # A check reads every round so far, so late ones are spaced out. No verdict depends on that.
        is_due = attempt.n % max(1, attempt.n // 100) == 0
        if self._plan.early_stop and is_due and not self._left_in_round[group, attempt.n]:
            self._check_early_stop(self._groups[group])
        if cell and ((attempt.doubt and attempt.error) or (attempt.counted and is_deferred(cell))):
            self._held.setdefault(group, set()).add(attempt.id)
        else:
            yield ruling_for(cell, attempt) if cell else Ruling(attempt)
        if not self._left[group]:
            self._not_worse_left -= group in self._not_worse
            if group not in self._not_worse or not self._not_worse_left:
                yield from self._release(group)

    def release_all(self) -> Iterator[Ruling]:
        while self._held:
            yield from self._release(next(iter(self._held)))

    def _release(self, group: str) -> Iterator[Ruling]:
        names = self._not_worse if group in self._not_worse else [group]
        if held := {id for name in names for id in self._held.pop(name, ())}:
            every = [self._groups[name] for name in names]
            score(every, early_stop=self._plan.early_stop)
            yield from (
                r for cases in every for r in deferred_rulings(cases) if r.attempt.id in held
            )

    def _check_early_stop(self, cases: list[Eval]) -> None:
        """Stop each variant that is decided, and each control whose variants have all stopped."""
        controls: dict[tuple[str, str], list[int | None]] = {}
        for arm in arms(cases):
            stop = last_round(arm)
            for sample in arm:
                if sample.control:
                    last = stop if sample.is_comparable else None
                    controls.setdefault((sample.case.id, sample.control.cell.key), []).append(last)
                    if last:
                        self._last_round[sample.case.id, sample.cell.key] = last
        for control, rounds in controls.items():
            if all(rounds):
                self._last_round[control] = max(filter(None, rounds))
