"""A YAML file of cases, collected as a module with one eval that is parametrized by them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_reeval.attempt.api.context import Attempt
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.plan.project import Flags
from pytest_reeval.pytest_plugin.collection.expansion import Unplanned, plan_of, unreadable
from pytest_reeval.pytest_plugin.collection.projects import Projects

if TYPE_CHECKING:
    from pytest_reeval.cases.case import Case

__tracebackhide__ = True


class _Unreadable(pytest.Item):
    def __init__(self, *, error: ReevalError, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.stash[unreadable] = Unplanned(error)
        self.add_marker("reeval")

    def runtest(self) -> None:
        raise self.stash[unreadable].error

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class CaseFile(pytest.Module):
    def __init__(self, *, projects: Projects, broken: list[ReevalError], **arguments: Any) -> None:
        """If the file cannot be read, the reason is added to `broken`."""
        super().__init__(**arguments)
        self._projects = projects
        self._broken = broken

    def collect(self) -> Iterator[pytest.Item]:
        from pytest_reeval.cases.suite import Suite

        try:
            project = self._projects.of(self.path)
            self.suite = Suite(self.path, self._projects.shown(self.path), project)
        except ReevalError as error:
            # An error of collection would stop the ordinary tests too.
            self._broken.append(error)
            self.obj = ModuleType(self.path.name)
            yield _Unreadable.from_parent(self, name="cases", error=error)
            return
        self.obj = self._as_module()
        first: Unplanned | None = None
        for item in super().collect():
            assert isinstance(item, pytest.Function)
            params: dict[str, Any] = item.callspec.params
            place = self.path, self.suite.lines[params["case"].name] - 1, item.name
            item.reportinfo = lambda place=place: place  # type: ignore[method-assign, misc]
            if isinstance(planned := params["c"], Unplanned):
                # What the plan refuses comes from the config or a flag, so once is enough.
                params["c"] = first = first or planned
            elif planned.cell:
                try:
                    self.suite.admit(params["case"], planned.cell)
                except ReevalError as error:
                    params["c"] = Unplanned(error)
            yield item

    def _as_module(self) -> ModuleType:
        suite = self.suite

        def marks(case: Case) -> list[pytest.MarkDecorator]:
            return [
                getattr(pytest.mark, name)(**given) for name, given in suite.markers(case).items()
            ]

        @pytest.mark.parametrize(
            "case", [pytest.param(case, id=case.name, marks=marks(case)) for case in suite.cases]
        )
        async def run(c: Attempt, case: Case) -> None:
            await suite.run(c, case)

        run.__test__ = True  # type: ignore[attr-defined]
        module = ModuleType(self.path.name)
        setattr(module, suite.skill or "cases", run)
        return module


def vet_baselines(flags: Flags, items: Iterable[pytest.Item]) -> list[str]:
    """Refuse a flag that none of these items reads, and return the notes on their baselines."""
    if not flags.baseline:
        return []
    notes, gates = [], []
    for item in items:
        if isinstance(item, pytest.Function) and isinstance(item.parent, CaseFile):
            notes.append(item.parent.suite.without_control(item.callspec.params["case"]))  # type: ignore[arg-type]
            if isinstance(planned := plan_of(item), PlannedAttempt) and planned.cell:
                gates.append(planned.cell.gate)
    if not notes:
        problem = "--reeval-baseline is read only by YAML cases, and none is selected."
        fix = "Drop it. An eval in Python has the compare marker."
        raise ReevalError(Code.INVALID_OPTION, f"{problem} {fix}")
    if flags.min_delta is not None and not any(g.on_lift or g.no_baseline for g in gates):
        problem = "--reeval-min-delta has nothing to gate, as no selected case runs a baseline."
        raise ReevalError(Code.INVALID_OPTION, f"{problem} Drop it, or select more.")
    return list(dict.fromkeys(filter(None, notes)))
