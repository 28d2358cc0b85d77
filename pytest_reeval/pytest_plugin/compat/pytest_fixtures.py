"""The private records that pytest keeps of which fixtures a test uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

ANYIO_FIXTURE = "anyio_backend"

MONKEYPATCH_METHODS = pytest.MonkeyPatch, ("setattr", "delattr", "setitem", "delitem")
"""The methods of pytest that are wrapped while attempts run at once, to notice their use."""


def uses_fixture(metafunc: pytest.Metafunc, name: str, *, module: str) -> bool:
    """Return whether `name` resolves to the fixture of `module`, or to one that builds on it."""
    definitions = metafunc._arg2fixturedefs.get(name, ())
    others = [each for each in definitions if each.func.__module__ != module]
    for definition in reversed(definitions):
        if definition not in others:
            if definitions[0] in others and not inspect.iscoroutinefunction(metafunc.function):
                # This test is no eval, so it gets the other plugin's fixture that ours hides.
                metafunc._arg2fixturedefs[name] = others
                return False
            return True
        if name not in definition.argnames:
            break
    return False


def drop_anyio_backend(metafunc: pytest.Metafunc) -> None:
    """Remove the fixture that anyio adds to async tests, as each value would rerun the agents."""
    fixtures = metafunc._arg2fixturedefs
    asked_for = {name for all in fixtures.values() for each in all for name in each.argnames}
    asked_for.update(argument_names(metafunc.definition))
    if ANYIO_FIXTURE in metafunc.fixturenames and ANYIO_FIXTURE not in asked_for:
        metafunc.fixturenames.remove(ANYIO_FIXTURE)
        fixtures.pop(ANYIO_FIXTURE, None)


def argument_names(item: pytest.Function) -> Sequence[str]:
    return item._fixtureinfo.argnames


def declared_fixtures(item: pytest.Function) -> list[pytest.FixtureDef[Any]]:
    return [each for all in item._fixtureinfo.name2fixturedefs.values() for each in all]


def fixture_scopes(item: pytest.Function) -> dict[pytest.FixtureDef[Any], str]:
    """Return each fixture that the item declares or has fetched, with its scope for this item."""
    fetched = item._request._fixture_defs.values() if item._request else ()
    scopes = item.callspec._arg2scope
    return {
        definition: scopes.get(definition.argname, definition._scope).value
        for definition in (*declared_fixtures(item), *fetched)
    }


def function_fixtures(
    item: pytest.Function, is_harmless: Callable[[object], bool]
) -> Iterator[pytest.FixtureDef[Any]]:
    """Yield the function-scoped fixtures, except harmless autouse ones and what only they need."""
    info, scopes = item._fixtureinfo, fixture_scopes(item)
    marked = (name for mark in item.iter_markers("usefixtures") for name in mark.args)
    asked_for = {*info.argnames, *marked}
    names = [
        name
        for name in info.initialnames
        if name in asked_for
        or not all(is_harmless(each.func) for each in info.name2fixturedefs.get(name, ()))
    ]
    for name in names:
        for definition in info.name2fixturedefs.get(name, ()):
            names += [needed for needed in definition.argnames if needed not in names]
            if scopes[definition] == "function":
                yield definition


def reset_fixtures(item: pytest.Function) -> None:
    """Forget the fixtures of an item that has been torn down, so that it can be set up again."""
    item._initrequest()


def release_fixtures(item: pytest.Function) -> None:
    """Let the fixtures of a finished item be freed, as pytest's `runtestprotocol` does."""
    item._request = item.funcargs = None  # type: ignore[assignment]
