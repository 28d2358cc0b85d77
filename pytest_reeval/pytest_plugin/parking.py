"""Setting an item aside between its setup and its call, so that another can be set up.

This is the only module that changes pytest's private state to schedule attempts.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

IS_TESTED = (8, 4) <= pytest.version_tuple[:2] < (9, 3)
"""Under any other version, attempts run one after another."""

_SAFE = {"tmp_path", "_function_scoped_runner"}
_CATCH_WARNINGS = {"warns", "deprecated_call", "catch_warnings"}


class Parked:
    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        # An item that a marker skipped never reached the stack.
        self._entry = item.session._setupstate.stack.pop(item, None)
        self._fixtures = []
        for definition, scope in _fixtures(item).items():
            if scope == "function" and definition.cached_result is not None:
                self._fixtures.append(
                    (definition, definition.cached_result, definition._finalizers[:])
                )
                definition.cached_result = None
                definition._finalizers.clear()

    @contextmanager
    def resumed(self, *, is_last: bool) -> Iterator[None]:
        """Put it back for its call and teardown. Only the last may tear down wider scopes."""
        state = self._item.session._setupstate
        wider = state.stack
        if not is_last:
            state.stack = {}
        if self._entry:
            state.stack[self._item] = self._entry
        for definition, result, finalizers in self._fixtures:
            definition.cached_result = result
            definition._finalizers[:] = finalizers
        try:
            yield
        finally:
            state.stack = wider


def move_on(item: pytest.Function, nextitem: pytest.Function) -> bool:
    """Leave `item`'s collectors for `nextitem`'s, unless that would disturb a parked item."""
    if _conditions(item) != _conditions(nextitem):
        return False
    if item.parent is nextitem.parent:
        return True
    state, ahead = item.session._setupstate, nextitem.listchain()
    # Every collector has one finalizer, which is its own empty teardown.
    has_teardown = any(
        len(entry[0]) > 1 for node, entry in state.stack.items() if node not in ahead
    )
    has_setup = any(
        scope in ("class", "module", "package") and definition.cached_result is None
        for definition, scope in _fixtures(nextitem).items()
    )
    if has_teardown or has_setup:
        return False
    state.teardown_exact(nextitem)
    return True


def what_may_patch(item: pytest.Function) -> str | None:
    """Something that may patch the process while the test waits, if it uses any."""
    if "request" in item._fixtureinfo.argnames:
        return "the fixture request"
    if catchers := _CATCH_WARNINGS.intersection(inspect.unwrap(item.function).__code__.co_names):
        return f"{min(catchers)}()"
    for definition, scope in _fixtures(item).items():
        is_known = definition.argname in (*_SAFE, "c") or "c" in definition.argnames
        if scope == "function" and not is_known and _has_teardown(definition):
            return f"the fixture {definition.argname}"
    return None


@functools.lru_cache(maxsize=1000)
def _has_teardown(definition: pytest.FixtureDef[Any]) -> bool:
    function = inspect.unwrap(definition.func)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return True
    names = set(function.__code__.co_names) if hasattr(function, "__code__") else set()
    only_reads = names & {"param", "config", "node"} and not names & {
        "addfinalizer",
        "getfixturevalue",
    }
    return "request" in definition.argnames and not only_reads


def _conditions(item: pytest.Function) -> tuple[object, ...]:
    """What holds for the whole process while the item runs, and can change with the next."""
    spec = item.callspec
    wider = {
        name: spec.indices[name] for name, s in spec._arg2scope.items() if s.value != "function"
    }
    # An index means another value where another function declares the parameter.
    owner = (item.parent, item.originalname) if wider else None
    return wider, owner, [mark.args for mark in item.iter_markers("filterwarnings")]


def _fixtures(item: pytest.Function) -> dict[pytest.FixtureDef[Any], str]:
    """Each with the scope that it has for this item."""
    declared = [each for all in item._fixtureinfo.name2fixturedefs.values() for each in all]
    scopes = item.callspec._arg2scope
    return {
        definition: scopes.get(definition.argname, definition._scope).value
        for definition in (
            *declared,
            *(item._request._fixture_defs.values() if item._request else ()),
        )
    }


def release(item: pytest.Function) -> None:
    """As `runtestprotocol` does, so that the item's fixtures can be freed."""
    item._request = item.funcargs = None  # type: ignore[assignment]
