"""Which evals must run alone, as far as their hooks, fixtures and code show before they start.

An attempt that runs beside others is outside its own call phase, and shares the process.
What cannot be seen here, `exclusive` catches as it happens.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from pytest_reeval.pytest_plugin.collection.python_files import is_the_projects, nested_code
from pytest_reeval.pytest_plugin.compat import pytest_internals, suspension
from pytest_reeval.pytest_plugin.compat.other_plugins import is_idle

_SAFE_FIXTURES = {"c", "tmp_path", "_function_scoped_runner"}

_PATCHING_NAMES = {
    *("chdir", "fchdir", "putenv", "unsetenv", "load_dotenv", "umask", "setlocale"),
    *("warns", "deprecated_call", "catch_warnings", "redirect_stdout", "redirect_stderr"),
    "MonkeyPatch",
}
_PATCHING_MODULES = {"unittest.mock": "mock.patch", "mock.mock": "mock.patch"}
_PATCHING_PACKAGES = {"freezegun", "time_machine", "pytest_check", "inline_snapshot"}
_CALLED_UNNAMED = "__init__", "__call__", "__enter__", "__aenter__"
_CHANGES_A_DICT = {"update", "setdefault", "pop", "popitem", "clear"}


class Patchers:
    """Looks at each function once."""

    def __init__(self) -> None:
        self._found: dict[object, str | None] = {}

    def of(self, item: pytest.Function) -> str | None:
        """Something that may patch the process while the test waits, if it uses any."""
        return (
            self._among_hooks(item)
            or self._among_fixtures(item)
            or self._in_code(item.function, item.cls)
        )

    def _among_hooks(self, item: pytest.Function) -> str | None:
        hooks, protocol = item.ihook, item.config.hook.pytest_runtest_protocol
        # Of these two, pytest asks no other plugin once this one has answered.
        answered = (*protocol.get_hookimpls(), *hooks.pytest_pyfunc_call.get_hookimpls())
        wrappers = (each for each in answered if each.wrapper or each.hookwrapper)
        for hook in (*wrappers, *hooks.pytest_runtest_call.get_hookimpls()):
            if not is_idle(hook.function, item):
                return _describe(hook)
        tearing_down = [each.plugin for each in hooks.pytest_runtest_teardown.get_hookimpls()]
        for hook in hooks.pytest_runtest_setup.get_hookimpls():
            # Like a fixture, a setup is suspect once it has a teardown.
            if _is_own(hook.function) and (
                hook.plugin in tearing_down or self._in_code(hook.function)
            ):
                return _describe(hook)
        return None

    def _among_fixtures(self, item: pytest.Function) -> str | None:
        if "request" in pytest_internals.argument_names(item):
            return "the fixture request"
        for definition in suspension.function_fixtures(item, lambda func: is_idle(func, item)):
            if definition not in self._found:
                is_safe = definition.argname in _SAFE_FIXTURES or "c" in definition.argnames
                may_patch = (not is_safe and _has_teardown(definition)) or self._in_code(
                    definition.func
                )
                self._found[definition] = f"the fixture {definition.argname}" if may_patch else None
            if found := self._found[definition]:
                return found
        return None

    def _in_code(self, function: object, owner: type | None = None) -> str | None:
        """In the function, its decorators, or any code of the project that it names."""
        function = getattr(function, "__func__", function)
        if (key := (id(function), owner)) not in self._found:
            self._found[key] = next(_patchers(function, owner), None)
        return self._found[key]


def _describe(hook: Any) -> str:
    plugin = Path(hook.plugin_name).name if hook.plugin_name.endswith(".py") else None
    return f"{hook.function.__name__} in {plugin or hook.function.__module__}"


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


def _patchers(start: object, owner: type | None) -> Iterator[str]:
    pending, seen = [start], set[int]()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if name := _known_patcher(value):
            yield name
        if type(value) is not FunctionType:
            continue
        pending.append(vars(value).get("__wrapped__"))
        if not _is_own(value) and not (value is start and inspect.iscoroutinefunction(value)):
            continue
        codes = list(nested_code(value.__code__))
        names = {name for code in codes for name in code.co_names}
        yield from (f"{name}()" for name in sorted(names & _PATCHING_NAMES))
        if "environ" in names and any(map(_writes_environ, codes)):
            yield "a write to os.environ"
        pending += _named(value, sorted(names), owner)


def _known_patcher(value: object) -> str | None:
    """By what it is, under whatever name it was imported."""
    kind = type(value)
    if type(value) is FunctionType:
        # A decorator's wrapper has the name and the module of what it wraps, but not its globals.
        module, name = str(value.__globals__.get("__name__")), value.__code__.co_name
    else:
        named: Any = value if issubclass(kind, type | BuiltinFunctionType) else kind
        module, name = str(named.__module__), named.__name__
    if name in _PATCHING_NAMES:
        return f"{name}()"
    if (package := module.partition(".")[0]) in _PATCHING_PACKAGES:
        return package
    is_a_patch = kind is FunctionType or name.startswith("_patch")
    return _PATCHING_MODULES.get(module) if is_a_patch else None


def _named(function: FunctionType, names: list[str], owner: type | None) -> Iterator[object]:
    """What the code's names stand for: globals, imports, closures, and attributes of these."""
    found = [space.get(name) for space in (function.__globals__, sys.modules) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            found.append(cell.cell_contents)
    holders, seen = [each for each in (*found, owner) if each is not None], set[int]()
    while holders:
        if id(holder := holders.pop()) not in seen:
            seen.add(id(holder))
            yield holder
            holders += _attributes(holder, names)


def _attributes(holder: object, names: Iterable[str]) -> Iterator[object]:
    """Read from dicts alone, since a property or a lazy object would run the project's code."""
    kind = type(holder)
    if issubclass(kind, ModuleType):
        space = object.__getattribute__(holder, "__dict__")
        yield from (space[name] for name in names if name in space)
    elif kind in (staticmethod, classmethod):
        yield holder.__func__  # type: ignore[attr-defined]
    else:
        for base in (holder if issubclass(kind, type) else kind).__mro__:  # type: ignore[attr-defined]
            methods = vars(base)
            wanted = (methods[name] for name in (*names, *_CALLED_UNNAMED) if name in methods)
            yield from filter(_is_own, wanted)


def _is_own(function: object) -> bool:
    if type(function) in (staticmethod, classmethod) or inspect.ismethod(function):
        function = function.__func__  # type: ignore[attr-defined]
    return type(function) is FunctionType and is_the_projects(function.__code__.co_filename)


def _writes_environ(code: CodeType) -> bool:
    """True for `environ.update(...)` and its like, and `environ[key] = ...` with a simple key."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return any(
        step.argval == "environ"
        and (
            (after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _CHANGES_A_DICT)
            or then.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
        )
        for step, after, then in zip(steps, steps[1:], steps[2:], strict=False)
    )
