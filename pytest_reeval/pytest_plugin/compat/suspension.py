"""Setting an item aside between its setup and its call, so that another can be set up.

This is the only module that changes pytest's private state to schedule attempts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest


def what_is_missing(item: pytest.Function) -> str | None:
    """Try each use that this module makes of pytest's private state, and name one that fails."""
    session = item.session
    try:
        state = type(session._setupstate)()
        state.setup(session)  # type: ignore[arg-type]
        entry = state.stack.pop(session)
        if len(entry[0]) != 1:
            return "the setup stack holds other entries"
        state.stack = {session: entry}
        state.teardown_exact(None)
        if state.stack:
            return "the setup stack is kept elsewhere"
        _conditions(item)
        for definition in _fixtures(item):
            _ = definition.cached_result, definition._finalizers[:]
    except (AttributeError, LookupError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


class SuspendedItem:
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


@contextmanager
def among_its_collectors(item: pytest.Function) -> Iterator[None]:
    """Let an item be set up again and parked, though later items may have left its module."""
    state = item.session._setupstate
    wider = state.stack
    # A collector is left only if it has nothing to tear down.
    state.stack = {node: wider.get(node, ([], None)) for node in item.listchain()[:-1]}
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


def function_fixtures(
    item: pytest.Function, is_idle: Callable[[object], bool]
) -> Iterator[pytest.FixtureDef[Any]]:
    """Those of function scope, without the autouse ones that are idle and what only they need."""
    info, scopes = item._fixtureinfo, _fixtures(item)
    asked_for = {
        *info.argnames,
        *(n for mark in item.iter_markers("usefixtures") for n in mark.args),
    }
    names = [
        name
        for name in info.initialnames
        if name in asked_for
        or not all(is_idle(each.func) for each in info.name2fixturedefs.get(name, ()))
    ]
    for name in names:
        for definition in info.name2fixturedefs.get(name, ()):
            names += [needed for needed in definition.argnames if needed not in names]
            if scopes[definition] == "function":
                yield definition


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
