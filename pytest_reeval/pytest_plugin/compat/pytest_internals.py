"""What we need of pytest and pytest-asyncio that they have no public name for.

`parking` holds the rest: the state that running attempts at once has to move aside.
"""

from __future__ import annotations

import ast
import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, Literal

import pytest
from _pytest.assertion.rewrite import rewrite_asserts
from _pytest.mark.expression import Expression
from _pytest.runner import check_interactive_exception
from _pytest.skipping import evaluate_skip_marks

from pytest_reeval.pytest_plugin.compat import vscode

ANYIO_FIXTURE = "anyio_backend"


def uses_fixture(metafunc: pytest.Metafunc, name: str, *, module: str) -> bool:
    """Whether `name` resolves to the fixture of `module`, or to one that builds on it."""
    definitions = metafunc._arg2fixturedefs.get(name, ())
    others = [each for each in definitions if each.func.__module__ != module]
    for definition in reversed(definitions):
        if definition not in others:
            if others[:1] == [definitions[0]] and not inspect.iscoroutinefunction(
                metafunc.function
            ):
                # Another plugin's fixture of this name was here first, and this is no eval.
                metafunc._arg2fixturedefs[name] = others
                return False
            return True
        if name not in definition.argnames:
            break
    return False


def drop_anyio_backend(metafunc: pytest.Metafunc) -> None:
    """anyio adds it to async tests, and each of its values would run the agents again."""
    fixtures = metafunc._arg2fixturedefs
    asked_for = {name for all in fixtures.values() for each in all for name in each.argnames}
    asked_for.update(argument_names(metafunc.definition))
    if ANYIO_FIXTURE in metafunc.fixturenames and ANYIO_FIXTURE not in asked_for:
        metafunc.fixturenames.remove(ANYIO_FIXTURE)
        fixtures.pop(ANYIO_FIXTURE, None)


def parametrize_each_case(
    metafunc: pytest.Metafunc, name: str, values: Callable[[Any], Sequence[Any]]
) -> list[list[Any]]:
    """Like an indirect `parametrize`, with values of its own for each case so far.

    `values` is given the case's callspec, or None. Neighbours that are given one list are
    parametrized together, which is much quicker. Gives each case's new callspecs, in order.
    """
    cases: Sequence[Any] = metafunc._calls or [None]
    given = [(case, values(case)) for case in cases]
    found = []
    for _, group in groupby(given, lambda pair: id(pair[1])):
        alike, (shared, *_) = zip(*group, strict=True)
        metafunc._calls = [case for case in alike if case]
        metafunc.parametrize(name, shared, indirect=True, scope="function")
        calls, size = metafunc._calls, len(shared)
        found += [calls[start : start + size] for start in range(0, len(calls), size)]
    metafunc._calls = [call for calls in found for call in calls]
    return found


def sort_calls(metafunc: pytest.Metafunc, key: Callable[[Any], int]) -> None:
    metafunc._calls.sort(key=key)


def argument_names(item: pytest.Function) -> Sequence[str]:
    return item._fixtureinfo.argnames


def call_without_a_runner(item: pytest.Function) -> None:
    """pytest-asyncio would replace the function with one that runs the loop itself."""
    item.runtest = partial(pytest.Function.runtest, item)  # type: ignore[method-assign]


def request_afresh(item: pytest.Function) -> None:
    """Forget the fixtures of an item that has been torn down, so that it can be set up again."""
    item._initrequest()


def run_phase(
    item: pytest.Item, when: Literal["setup", "call", "teardown"], **arguments: object
) -> pytest.TestReport:
    """Run one of an item's phases through every plugin, and keep its report from being logged."""
    phase = partial(getattr(item.ihook, f"pytest_runtest_{when}"), item=item, **arguments)
    reraise = (pytest.exit.Exception, *[KeyboardInterrupt] * (not item.config.option.usepdb))
    call = pytest.CallInfo.from_call(phase, when, reraise)
    report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
    if check_interactive_exception(call, report):
        plugins = item.config.pluginmanager
        # Debuggers need this now. VS Code would show the report, before it is masked and ruled on.
        left_out = [plugins.get_plugin(vscode.ADAPTER)]
        interact = plugins.subset_hook_caller("pytest_exception_interact", left_out)
        interact(node=item, call=call, report=report)
    return report


@contextmanager
def between_phases(config: pytest.Config) -> Iterator[None]:
    """Capture output as in a phase. The next phase gets what is captured."""
    with ExitStack() as undo:
        if capture := config.pluginmanager.get_plugin("capturemanager"):
            capture.resume_global_capture()
            undo.callback(capture.suspend_global_capture)
        yield


def saved_descriptors(config: pytest.Config, descriptor: int) -> list[int]:
    """The copy that pytest's capture puts back whenever it is suspended, if it has one."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    captures = getattr(manager, "_global_capturing", None)
    capture = getattr(captures, "out" if descriptor == 1 else "err", None)
    return [capture.targetfd_save] if capture and hasattr(capture, "targetfd_save") else []


def replace_in_ids(metafunc: pytest.Metafunc, values: Collection[str], mask: str) -> None:
    """Each id that holds one of the values gets its number too, so that it stays unique."""
    for number, call in enumerate(metafunc._calls):
        if found := sorted((value for value in values if value in call.id), key=len, reverse=True):
            id = functools.reduce(lambda id, value: id.replace(value, mask), found, call.id)
            metafunc._calls[number] = dataclasses.replace(call, _idlist=[f"{id}{number}"])


def fixture_functions(item: pytest.Function) -> list[Callable[..., object]]:
    return [each.func for all in item._fixtureinfo.name2fixturedefs.values() for each in all]


def will_skip(item: pytest.Item) -> bool:
    try:
        return evaluate_skip_marks(item) is not None
    except pytest.fail.Exception:
        return False


def picks_by_name(expression: str) -> bool:
    """Whether a -m or -k needs some name to be there: "smoke" does, and "not slow" does not."""
    return bool(expression.strip()) and not Expression.compile(expression).evaluate(
        lambda name, /, **arguments: False
    )


def add_introspection(tree: ast.Module, source: bytes, path: str, config: pytest.Config) -> None:
    rewrite_asserts(tree, source, path, config)


@contextmanager
def session_loop(request: pytest.FixtureRequest) -> Iterator[asyncio.AbstractEventLoop]:
    if request.config.pluginmanager.has_plugin("asyncio"):
        yield request.getfixturevalue("_session_scoped_runner").get_loop()
    else:
        with asyncio.Runner() as runner:
            yield runner.get_loop()


@contextmanager
def on_session_loop(fixture: Callable[..., object]) -> Iterator[None]:
    """Have pytest-asyncio run an async fixture where its eval runs, however it is declared."""
    function = getattr(fixture, "__func__", fixture)
    with pytest.MonkeyPatch.context() as patch:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            patch.setattr(function, "_force_asyncio_fixture", True, raising=False)
            patch.setattr(function, "_loop_scope", "session", raising=False)
        yield
