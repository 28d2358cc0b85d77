"""Which of the collected evals this run takes on. Ordinary tests are never touched."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.plan.attempts import Slot
from pytest_reeval.plan.fingerprints.fingerprint import Source, add_fingerprints
from pytest_reeval.plan.previous_run import Earlier
from pytest_reeval.plan.project import Project
from pytest_reeval.plan.validation import distinct_cells, vet
from pytest_reeval.pytest_plugin import options
from pytest_reeval.pytest_plugin.collection.case_files import vet_baselines
from pytest_reeval.pytest_plugin.collection.expansion import Unplanned, planned
from pytest_reeval.pytest_plugin.collection.python_files import PythonFiles
from pytest_reeval.pytest_plugin.compat.pytest_internals import (
    fixture_functions,
    picks_by_name,
    will_skip,
)
from pytest_reeval.run.preflight import check_prices, routes_of
from pytest_reeval.run.pricing import likely_spends
from pytest_reeval.run.run_plan import Brief
from pytest_reeval.sandbox.known_secrets import KnownSecrets

Slots = Mapping[pytest.Item, Slot]

_COSTS_MONEY = "this eval costs money: ask for it with -m reeval"
_NOT_ON_WINDOWS = "evals do not run on Windows. Run pytest in WSL, or on Linux or macOS."


@dataclass
class Selection:
    slots: Slots = field(default_factory=dict)

    to_run: Sequence[Slot] = ()
    """The slots that no marker skips."""

    project: Project | None = None
    brief: Brief | None = None
    earlier: Earlier | None = None

    problems: list[ReevalError] = field(default_factory=list)
    """Why no eval can run."""

    unasked: int = 0
    """How many attempts are skipped because they cost money."""


def select(
    session: pytest.Session,
    items: list[pytest.Item],
    unplanned: Sequence[ReevalError],
    unreadable: Sequence[ReevalError],
    earlier: Earlier | None,
) -> Selection:
    """`unreadable` files stop every eval, as nobody can tell whether their cases are selected."""
    config, selection = session.config, Selection(earlier=earlier)
    # pytest finishes its collection even as it refuses a path, and will say so itself.
    if isinstance(sys.exception(), pytest.UsageError):
        selection.problems = [*unreadable, *unplanned]
        return selection
    try:
        _deselect(config, items, earlier)
        if not items and not session.testsfailed:
            selection.problems = [*unreadable, *unplanned] or [
                earlier.nothing_left() if earlier else _nothing_to_run(config)
            ]
            return selection
        found = {item: plan for item in items if (plan := planned(item))}
        errors = (plan.error for plan in found.values() if isinstance(plan, Unplanned))
        selection.problems = list(dict.fromkeys([*unreadable, *errors])) if found else []
        if session.testsfailed and not config.option.continue_on_collection_errors:
            raise ReevalError(Code.BAD_EVAL, "no eval runs until every file can be collected.")
        if not selection.problems and not config.option.collectonly:
            slots = {item: slot for item, slot in found.items() if isinstance(slot, Slot)}
            _take_on(selection, config, items, slots)
    except ReevalError as error:
        selection.problems.append(error)
    return selection


def _take_on(
    selection: Selection, config: pytest.Config, items: Sequence[pytest.Item], slots: Slots
) -> None:
    earlier = selection.earlier
    for item, slot in slots.items():
        if reason := earlier and earlier.reason_to_skip(slot):
            item.add_marker(pytest.mark.skip(reason=reason), append=False)
    skipped = set(filter(will_skip, slots))
    is_asked = _asked_for(config, [item for item in items if item not in slots])
    cannot_run = sys.platform == "win32"
    unasked = {i for i, s in slots.items() if (s.costs_money or cannot_run) and not is_asked(i)}
    unasked -= skipped
    for item in unasked:
        item.add_marker(pytest.mark.skip(reason=_NOT_ON_WINDOWS if cannot_run else _COSTS_MONEY))
    selection.unasked = 0 if cannot_run else len(unasked)
    slots = {item: slot for item, slot in slots.items() if item not in unasked}
    to_run = [slot for item, slot in slots.items() if item not in skipped]
    if cannot_run and to_run:
        raise ReevalError(Code.UNSUPPORTED, _NOT_ON_WINDOWS)
    if earlier and not (slots if earlier.resumes else to_run):
        raise earlier.nothing_left()
    if not slots and options.expects_evals(config):
        raise _nothing_to_run(config)
    # Where ordinary tests are all that runs, there is no run of ours to record.
    if not to_run and len(slots) < len(items) and not earlier:
        return
    project, *others = dict.fromkeys(slot.eval.project for slot in slots.values())
    if others:
        names = ", ".join(each.config_name for each in (project, *others))
        raise ReevalError(
            Code.BAD_CONFIG,
            f"these evals are under several configs ({names}). Run one project at a time.",
        )
    notes = vet(project, to_run) + vet_baselines(project.flags, slots)
    by_id = {item.nodeid: slot for item, slot in slots.items()}
    brief = Brief.of(project, by_id, notes, (item.nodeid for item in skipped))
    if earlier or not project.flags.dry_run:
        secrets = KnownSecrets.among(project.variables, brief.secret_variables)
        read = PythonFiles.of(config).read
        add_fingerprints(brief.evals, _sources(slots), project, secrets, read)
    if earlier:
        brief.follow(earlier, by_id)
    if project.flags.dry_run:
        brief.notes += _notes_on_prices(project, to_run)
        brief.likely = likely_spends(to_run, project.config.prices)
    selection.brief = brief
    selection.slots, selection.to_run, selection.project = slots, to_run, project


def _notes_on_prices(project: Project, slots: Sequence[Slot]) -> list[str]:
    """What preflight will say, which a dry run does not come to."""
    cells = distinct_cells(slots)
    try:
        return check_prices(project, routes_of(project, cells), cells)
    except ReevalError as error:
        return [f"the run would be refused: {error.message}"]


def _sources(slots: Slots) -> Iterator[Source]:
    for item, slot in {slot.eval: (item, slot) for item, slot in slots.items()}.values():
        assert isinstance(item, pytest.Function)
        values = {name: value for name, value in item.callspec.params.items() if name != "c"}
        classes = item.cls.__mro__ if item.cls else ()
        yield Source(slot.eval, (item.function, *fixture_functions(item)), classes, values)


def _deselect(config: pytest.Config, items: list[pytest.Item], earlier: Earlier | None) -> None:
    """By tags and filters, then by `only`, which holds within its file."""
    slots = {item: slot for item in items if isinstance(slot := planned(item), Slot)}
    kept = {item: slot for item, slot in slots.items() if _has_tags(slot)}
    if earlier:
        kept = {item: slot for item, slot in kept.items() if slot.key in earlier.planned}
    if filters := config.getoption("reeval_filter"):
        matched = {word: set(_matching(word, kept)) for word in filters}
        if kept and (unmatched := [word for word, found in matched.items() if not found]):
            message = f"the filter \"{unmatched[0]}\" matches no eval's id and no cell's key."
            raise ReevalError(Code.NOTHING_TO_RUN, message)
        kept = {item: kept[item] for item in set().union(*matched.values())}
    focused = {item.path for item, slot in kept.items() if slot.eval.plan.options.only}
    dropped = {
        item: None
        for item, slot in slots.items()
        if item not in kept or (item.path in focused and not slot.eval.plan.options.only)
    }
    if config.getoption("reeval_evals_only"):
        dropped |= {item: None for item in items if not planned(item)}
    if dropped:
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def _has_tags(slot: Slot) -> bool:
    project = slot.eval.project
    return all(
        (tag.removeprefix("!") in slot.eval.tags) != tag.startswith("!")
        for tag in (*project.profile.tags, *project.flags.tags)
    )


def _matching(word: str, slots: Slots) -> Iterator[pytest.Item]:
    for item, slot in slots.items():
        if word in slot.eval.id or (slot.cell and word in slot.cell.key):
            yield item


def _asked_for(
    config: pytest.Config, ordinary: Sequence[pytest.Item]
) -> Callable[[pytest.Item], bool]:
    expressions = config.option.markexpr, config.option.keyword
    if not ordinary or options.any_given(config) or any(map(picks_by_name, expressions)):
        return lambda item: True
    typed = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else ()
    here = config.invocation_params.dir
    paths = {Path(os.path.normpath(here / arg.partition("::")[0])) for arg in typed}
    # A folder is the evals' own path only if it has no ordinary test in it.
    paths -= {folder for path in {item.path for item in ordinary} for folder in path.parents}
    return lambda item: not paths.isdisjoint((item.path, *item.path.parents))


def _nothing_to_run(config: pytest.Config) -> ReevalError:
    option = config.option
    filters = {
        "-m": option.markexpr,
        "-k": option.keyword,
        "the profile": option.reeval_profile,
        "the tags": ", ".join(option.reeval_tag or ()),
    }
    used = " and ".join(f'{name} "{value}"' for name, value in filters.items() if value)
    after = f" after {used}" if used else ""
    message = f"no eval is left to run in {', '.join(config.args)}{after}. Widen the selection."
    if not used:
        message += (
            " Evals are in test_*.py and *.eval.yaml, and a folder that starts with a dot must be "
            "named. To write a first one: reeval init"
        )
    return ReevalError(Code.NOTHING_TO_RUN, message)
