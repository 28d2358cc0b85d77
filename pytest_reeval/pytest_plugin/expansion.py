"""From an eval function to its items: one for each case, harness, arm and run."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_reeval.plan.cascade import Level
from pytest_reeval.plan.cells import CasePlan, plan_case
from pytest_reeval.plan.needs import Need, read_needs
from pytest_reeval.plan.options import Compare, EvalOptions
from pytest_reeval.plan.project import Project
from pytest_reeval.plan.slots import EvalPlan, Slot, check_gates
from pytest_reeval.pytest_plugin.internals import parametrize_each_case
from pytest_reeval.pytest_plugin.options import register_marker
from pytest_reeval.pytest_plugin.projects import Projects
from pytest_reeval.spec.declared import Origin
from pytest_reeval.spec.errors import Code, ReevalError

_OURS = {
    "reeval": "reeval(runs=5, ...)",
    "compare": "compare(baseline=a, variants=[b])",
    "profile": 'profile("name", runs=5, ...)',
}
_NOT_TAGS = {
    *_OURS,
    "parametrize",
    "usefixtures",
    "filterwarnings",
    "skip",
    "skipif",
    "xfail",
    "asyncio",
}


@dataclass(frozen=True)
class Unplanned:
    """Stands for the attempts of an eval that is declared wrongly. It matters only if selected."""

    error: ReevalError


def planned(item: pytest.Item) -> Slot | Unplanned | None:
    """What an item is to do, or None for an ordinary test."""
    value = item.callspec.params.get("c") if hasattr(item, "callspec") else None
    return value if isinstance(value, Slot | Unplanned) else None


def expand(metafunc: pytest.Metafunc, projects: Projects, problems: list[ReevalError]) -> None:
    """Parametrize an eval. What is wrong with it is added to `problems`."""
    cases = _Cases(metafunc, projects)
    plans: list[EvalPlan] = []

    def attempts(callspec: Any) -> list[Any]:
        own = callspec.marks if callspec else []
        marks = _marks(metafunc.config, [*metafunc.definition.iter_markers(), *own])
        try:
            plans.append(case := cases.plan(callspec.id if callspec else None, own, marks))
        except ReevalError as error:
            problems.append(error)
            return [pytest.param(Unplanned(error), marks=marks, id=pytest.HIDDEN_PARAM)]
        if case.plan.skip:
            marks.append(pytest.mark.skip(reason=case.plan.skip.reason))
        return [
            pytest.param(slot, marks=marks, id=repr(slot) if slot.cell else pytest.HIDDEN_PARAM)
            for slot in case.slots()
        ]

    calls = parametrize_each_case(metafunc, "c", attempts)
    # In whole rounds across cases and arms, so that a run which is cut short stays balanced.
    calls.sort(key=lambda call: getattr(call.params["c"], "n", 0))
    try:
        check_gates(plans)
    except ReevalError as error:
        problems.append(error)
        for call in calls:
            call.params["c"] = Unplanned(error)


def _marks(config: pytest.Config, marks: Iterable[pytest.Mark]) -> list[pytest.MarkDecorator]:
    """Tags are read before the options are checked, so that -m also selects a broken eval."""
    tags: list[object] = []
    for mark in marks:
        given = mark.kwargs.get("tags", ()) if mark.name == "reeval" else ()
        tags += given if isinstance(given, list | tuple | set) else [given]
    names = [
        tag for tag in tags if isinstance(tag, str) and tag[:1].isalnum() and tag not in _NOT_TAGS
    ]
    for name in names:
        register_marker(config, f"{name}: a tag of evals.")
    return [getattr(pytest.mark, name) for name in dict.fromkeys(["reeval", *names])]


class _Cases:
    """The plans of one function's cases. Those with no markers of their own share one."""

    def __init__(self, metafunc: pytest.Metafunc, projects: Projects) -> None:
        self._definition = metafunc.definition
        self._function = metafunc.function
        self._projects = projects
        self._shared: CasePlan | None = None

    def plan(
        self, case: str | None, own: Sequence[pytest.Mark], added: Sequence[pytest.MarkDecorator]
    ) -> EvalPlan:
        project, where, levels = self._declared
        if any(mark.name in _OURS for mark in own):
            level = self._level(project, f"{where}[{case}]", own)
            plan = plan_case(project, [*levels, level], level.where)
        else:
            plan = self._shared = self._shared or plan_case(project, levels, where)
        marks = (*self._definition.iter_markers(), *own, *(each.mark for each in added))
        names = [mark.name for mark in marks]
        tags = tuple(sorted({*names, *plan.options.tags} - _NOT_TAGS))
        group = plan.options.id or where
        return EvalPlan(project, group, case or None, plan, tags, self._folder, self._needs)

    @cached_property
    def _declared(self) -> tuple[Project, str, list[Level]]:
        path = self._definition.path
        project = self._projects.of(path)
        if path not in project.eval_files:
            project.eval_files.append(path)
        where, levels = project.relative(path), []
        for node in self._definition.listchain():
            if isinstance(node, pytest.Class | pytest.Function):
                where += f"::{node.name}"
            levels.append(self._level(project, where, node.own_markers))
        if not inspect.iscoroutinefunction(self._function):
            message = f"{where} uses the c fixture, so it is an eval. Declare it with async def."
            raise ReevalError(Code.BAD_EVAL, message)
        return project, where, levels

    @cached_property
    def _needs(self) -> frozenset[Need]:
        return read_needs(self._function)

    @property
    def _folder(self) -> Path:
        return self._definition.path.parent

    def _level(self, project: Project, where: str, marks: Iterable[pytest.Mark]) -> Level:
        options, compare, profiles = [], None, defaultdict(list)
        for mark in marks:
            match mark.name, mark.args:
                case "reeval", ():
                    options.append(EvalOptions.from_data(mark.kwargs, Origin(where, self._folder)))
                case "compare", ():
                    origin = Origin(f"the compare marker of {where}", self._folder)
                    compare = Compare.from_data(mark.kwargs, origin)
                case "profile", (str(name),):
                    origin = Origin(f'profile("{name}") of {where}', self._folder)
                    project.check_profile(name, f"the profile marker of {where}")
                    profiles[name].append(EvalOptions.from_data(mark.kwargs, origin))
                case name, _ if name in _OURS:
                    message = f"the {name} marker of {where} must be written as {_OURS[name]}."
                    raise ReevalError(Code.BAD_EVAL, message)
        return Level(where, options, compare, profiles)
