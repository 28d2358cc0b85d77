"""Finding the evals that must run alone, from their hooks, fixtures and code.

An attempt that runs beside others shares the process with them, and its body runs outside its own
call phase. A patch that cannot be found here is caught by `exclusive.py` when it happens.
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

from pytest_reeval.pytest_plugin.collection.python_files import is_project_file, nested_code
from pytest_reeval.pytest_plugin.compat.pytest_asyncio import RUNNER_FIXTURE
from pytest_reeval.pytest_plugin.compat.pytest_fixtures import argument_names, function_fixtures

_SAFE_FIXTURES = {"c", "tmp_path", RUNNER_FIXTURE}

_ACTS_ONLY_WITH = {
    **dict.fromkeys(("_pytest", "pytest_reeval", "pytest_asyncio", "anyio", "xdist"), ""),
    **dict.fromkeys(("pytest_timeout", "pytest_randomly", "_hypothesis_pytestplugin"), ""),
    **dict.fromkeys(("pytest_playwright", "pytest_benchmark", "vscode_pytest"), ""),
    # An eval whose own code uses one of these two is caught by `_PATCHING_PACKAGES`.
    **dict.fromkeys(("pytest_check", "inline_snapshot"), ""),
    "langsmith": "langsmith",
    "logfire": "--logfire",
    "pytest_cov": "no_cover --cov-context",
    "pytest_django": "django_db django_isolate_apps urls ignore_template_errors",
    "pytest_recording": "vcr block_network --block-network",
    "pytest_trio": "trio",
}
"""Packages that have a hook around every test, or an autouse fixture.

Each is listed with the markers and options that make it act. Without one of those, it does nothing
that an eval's body depends on.
"""

_PATCHING_NAMES = {
    *("chdir", "fchdir", "putenv", "unsetenv", "load_dotenv", "umask", "setlocale"),
    *("warns", "deprecated_call", "catch_warnings", "redirect_stdout", "redirect_stderr"),
    "MonkeyPatch",
}
_PATCHING_MODULES = {"unittest.mock": "mock.patch", "mock.mock": "mock.patch"}
_PATCHING_PACKAGES = {"freezegun", "time_machine", "pytest_check", "inline_snapshot"}
_CALLED_IMPLICITLY = "__init__", "__call__", "__enter__", "__aenter__"
_CHANGES_A_DICT = {"update", "setdefault", "pop", "popitem", "clear"}


class PatchDetector:
    """Searches evals for whatever may patch the process, and examines each function once."""

    def __init__(self) -> None:
        self._found: dict[object, str | None] = {}

    def find(self, item: pytest.Function) -> str | None:
        """Name something of this item's that may patch the process while its body awaits."""
        return (
            self._in_hooks(item)
            or self._in_fixtures(item)
            or self._in_code(item.function, item.cls)
        )

    def _in_hooks(self, item: pytest.Function) -> str | None:
        hooks, protocol = item.ihook, item.config.hook.pytest_runtest_protocol
        # This plugin answers both of these hooks first, so only other plugins' wrappers run.
        answered = (*protocol.get_hookimpls(), *hooks.pytest_pyfunc_call.get_hookimpls())
        wrappers = (each for each in answered if each.wrapper or each.hookwrapper)
        for hook in (*wrappers, *hooks.pytest_runtest_call.get_hookimpls()):
            if not _is_harmless(hook.function, item):
                return _describe(hook)
        tearing_down = [each.plugin for each in hooks.pytest_runtest_teardown.get_hookimpls()]
        for hook in hooks.pytest_runtest_setup.get_hookimpls():
            # Like a fixture, a setup hook is suspect if its plugin also has a teardown.
            has_teardown, function = hook.plugin in tearing_down, hook.function
            if _is_project_code(function) and (has_teardown or self._in_code(function)):
                return _describe(hook)
        return None

    def _in_fixtures(self, item: pytest.Function) -> str | None:
        if "request" in argument_names(item):
            return "the fixture request"
        for definition in function_fixtures(item, lambda func: _is_harmless(func, item)):
            if definition not in self._found:
                is_safe = definition.argname in _SAFE_FIXTURES or "c" in definition.argnames
                is_suspect = not is_safe and _has_teardown(definition)
                may_patch = is_suspect or self._in_code(definition.func)
                self._found[definition] = f"the fixture {definition.argname}" if may_patch else None
            if found := self._found[definition]:
                return found
        return None

    def _in_code(self, function: object, owner: type | None = None) -> str | None:
        """Search the function, its decorators, and any code of the project that it names."""
        function = getattr(function, "__func__", function)
        if (key := (id(function), owner)) not in self._found:
            self._found[key] = next(_patchers(function, owner), None)
        return self._found[key]


def _is_harmless(function: object, item: pytest.Item) -> bool:
    """Return whether a plugin's hook or autouse fixture is known to leave this item alone."""
    triggers = _ACTS_ONLY_WITH.get(str(getattr(function, "__module__", "")).partition(".")[0])
    return triggers is not None and not any(
        item.config.getoption(name, None) if name[0] == "-" else item.get_closest_marker(name)
        for name in triggers.split()
    )


def _describe(hook: Any) -> str:
    plugin = Path(hook.plugin_name).name if hook.plugin_name.endswith(".py") else None
    return f"{hook.function.__name__} in {plugin or hook.function.__module__}"


def _has_teardown(definition: pytest.FixtureDef[Any]) -> bool:
    function = inspect.unwrap(definition.func)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return True
    names = set(function.__code__.co_names) if hasattr(function, "__code__") else set()
    may_add_teardown = names & {"addfinalizer", "getfixturevalue"}
    only_reads = names & {"param", "config", "node"} and not may_add_teardown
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
        if not _is_project_code(value) and not (
            value is start and inspect.iscoroutinefunction(value)
        ):
            continue
        codes = list(nested_code(value.__code__))
        names = {name for code in codes for name in code.co_names}
        yield from (f"{name}()" for name in sorted(names & _PATCHING_NAMES))
        if "environ" in names and any(map(_writes_environ, codes)):
            yield "a write to os.environ"
        pending += _named_objects(value, sorted(names), owner)


def _known_patcher(value: object) -> str | None:
    """Name a value that is known to patch, whatever name it was imported under."""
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


def _named_objects(
    function: FunctionType, names: list[str], owner: type | None
) -> Iterator[object]:
    """Yield what a function's names may refer to: globals, modules, cells and their attributes."""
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
    """Yield attributes from dicts only, as a property or a lazy object would run project code."""
    kind = type(holder)
    if issubclass(kind, ModuleType):
        space = object.__getattribute__(holder, "__dict__")
        yield from (space[name] for name in names if name in space)
    elif kind in (staticmethod, classmethod):
        yield holder.__func__  # type: ignore[attr-defined]
    else:
        for base in (holder if issubclass(kind, type) else kind).__mro__:  # type: ignore[attr-defined]
            methods = vars(base)
            wanted = (methods[name] for name in (*names, *_CALLED_IMPLICITLY) if name in methods)
            yield from filter(_is_project_code, wanted)


def _is_project_code(function: object) -> bool:
    if type(function) in (staticmethod, classmethod) or inspect.ismethod(function):
        function = function.__func__  # type: ignore[attr-defined]
    return type(function) is FunctionType and is_project_file(function.__code__.co_filename)


def _writes_environ(code: CodeType) -> bool:
    """Return whether the code has a call like `environ.update(...)`, or sets a simple key of it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return any(
        step.argval == "environ"
        and (
            (after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _CHANGES_A_DICT)
            or then.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
        )
        for step, after, then in zip(steps, steps[1:], steps[2:], strict=False)
    )
