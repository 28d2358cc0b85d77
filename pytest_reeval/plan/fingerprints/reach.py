"""All that an eval reaches in the project: code, and the values that importing it gave."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import os
import re
import string
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from pytest_reeval.plan.fingerprints.modules import Definition, Module, Modules
from pytest_reeval.plan.fingerprints.pieces import Piece, piece_of
from pytest_reeval.spec.declared import Declared
from pytest_reeval.spec.files import Directory, File

MAX_DEPTH = 40

_VARIES = re.compile(
    r"(time|random|uuid|secrets|tempfile|socket|platform|sys|getpass|threading|subprocess|faker"
    r"|numpy\.random|shutil\.which|os\.(getpid|urandom|cpu_count)|set|frozenset|hash|id)(\.|$)"
    r"|.*\.(now|utcnow|today|home|expanduser|cwd|getcwd)$"
)
"""What gives another result in each process or on each machine, though no input has changed."""

_RUN_NUMBER = re.compile(r"\.n\b|\brequest\.node\b|\bfaker\b")
_LOADS = re.compile(r"(?i)read|load|open|glob|dir|walk|file|env|pars|templ|config|setting|import_")


class ProjectCode:
    """What is known of the project's code, for all the evals that reach it."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.piece = functools.cache(piece_of)
        self.used_by = functools.cache(self._used_by)
        self.is_steady = functools.cache(self._is_steady)

    def _used_by(self, piece: Piece) -> list[tuple[Module | None, str]]:
        used: list[tuple[Module | None, str]] = []
        for parts, imports in piece.uses:
            for imported in imports:
                dotted = ".".join([imported.dotted, *parts[1:]])
                found = self.modules.find(dotted, is_imported=False)
                used += self.modules.resolve(*found) if found else [(None, dotted)]
            if not imports:
                used += self.modules.resolve(piece.module, parts)
        return list(dict.fromkeys(used))

    def _is_steady(self, module: Module, name: str) -> bool:
        """Whether its value differs between two runs only if an input does.

        A library may make up ids, so what it returns counts only where something is loaded.
        """
        pending, seen, loads, uses_a_library = [(module, name)], {(module, name)}, False, False
        for home, name in pending:
            statements = (each for each in home.bindings[name] if isinstance(each, ast.stmt))
            for piece in (self.piece(home, statement) for statement in statements):
                if piece.has_a_set or "'PYTEST_" in piece.text:
                    return False
                loads = loads or bool(_LOADS.search(piece.text))
                for other, used in self.used_by(piece):
                    if not other and _VARIES.match(used):
                        return False
                    uses_a_library = uses_a_library or (not other and "." in used)
                    if other and (other, used) not in seen:
                        seen.add((other, used))
                        pending.append((other, used))
        return loads or not uses_a_library


@dataclass
class Reach:
    """It grows with each value that is given to `add`."""

    code: ProjectCode
    summarise: Callable[[object], str]

    pieces: dict[Piece, bool] = field(default_factory=dict)
    """True for one that runs in an attempt, and false for one that has run on import."""

    values: dict[tuple[Module, str], str] = field(default_factory=dict)
    files: list[File | Directory] = field(default_factory=list)
    _functions: set[object] = field(default_factory=set)
    _objects: dict[int, tuple[object, str]] = field(default_factory=dict)
    _pending: list[tuple[Module | None, str, bool]] = field(default_factory=list)

    def add(self, value: object) -> object:
        """Returns the value as JSON that is the same in any process."""
        plain = self._plain(value)
        self._visit_pending()
        return plain

    def add_module(self, dotted: str) -> None:
        """All of one that is imported by its name, which may not have happened yet."""
        if found := self.code.modules.find(dotted, is_imported=False):
            self._follow(found[0], [])
            self._visit_pending()

    def may_vary(self) -> bool:
        """Whether it uses the clock, chance, the machine or the number of its attempt."""
        used = (name for each in self.pieces for home, name in self.code.used_by(each) if not home)
        in_code = (piece.has_a_set or _RUN_NUMBER.search(piece.text) for piece in self.pieces)
        return any(in_code) or any(map(_VARIES.match, used))

    def _visit_pending(self) -> None:
        while self._pending:
            module, name, is_running = self._pending.pop()
            if module:
                self._visit_name(module, name, is_running)

    def _plain(self, value: object, depth: int = 0, within: frozenset[int] = frozenset()) -> object:
        if value is None or isinstance(value, str | int | float):
            return value
        if depth > MAX_DEPTH or id(value) in within:
            return "..."
        add = functools.partial(self._plain, depth=depth + 1, within=within | {id(value)})
        match value:
            case File() | Directory():
                self.files.append(value)
                return None
            case Declared() if type(value).__module__.startswith("pytest_reeval."):
                return None
            case PurePath():
                # A folder may be the checkout, whose name is anyone's choice.
                return None if os.path.isdir(value) else value.name
            case bytes():
                return value.decode("latin-1")
            case re.Pattern():
                return add((value.pattern, value.flags))
            case enum.Enum():
                return add((type(value), value.name))
            case Decimal() | date() | timedelta() | range():
                return str(value)
            case dict():
                return [(add(key), add(each)) for key, each in value.items()]
            case list() | tuple():
                return list(map(add, value))
            case set() | frozenset():
                return sorted(repr(add(each)) for each in value)
            case functools.partial():
                return add((value.func, value.args, value.keywords))
            case ModuleType():
                self._follow(self.code.modules.of(vars(value)), [])
            case type():
                home = self.code.modules.of(
                    getattr(sys.modules.get(value.__module__), "__dict__", {})
                )
                self._follow(home, value.__qualname__.split("."))
            case _ if inspect.ismethod(value):
                return add((value.__func__, type(value.__self__)))
            case _ if inspect.isfunction(value):
                return self._add_function(value, add)
            case _ if id(value) in self._objects:
                return self._objects[id(value)][1]
            case _ if self._has_fields(value):
                slots = (name for name in getattr(type(value), "__slots__", ()) if name[:1] != "_")
                fields = {name: getattr(value, name, None) for name in slots}
                summary = self.summarise(
                    add((type(value), fields | getattr(value, "__dict__", {})))
                )
                self._objects[id(value)] = value, summary
                return summary
        return None

    def texts(self) -> list[str]:
        named = (f"{name} = {digest}" for (_, name), digest in self.values.items())
        return sorted({*(piece.text for piece in self.pieces), *named})

    def _has_fields(self, value: object) -> bool:
        if is_dataclass(value) or isinstance(value, BaseModel | SimpleNamespace | string.Template):
            return True
        return bool(
            self.code.modules.of(getattr(sys.modules.get(type(value).__module__), "__dict__", {}))
        )

    def _add_function(self, function: Any, add: Callable[[object], object]) -> object:
        module, code = self.code.modules.of(function.__globals__), function.__code__
        if function not in self._functions:
            self._functions.add(function)
            add(getattr(function, "__wrapped__", None))
            if module and (node := _definition(module, code)):
                self._visit(self.code.piece(module, node, True), True)
        # What a decorator or a factory of evals was given.
        return add(_enclosed(function)) if module else None

    def _visit(self, piece: Piece, is_running: bool) -> None:
        if self.pieces.get(piece) not in (True, is_running):
            self.pieces[piece] = is_running
            self._pending += ((*found, is_running) for found in self.code.used_by(piece))

    def _follow(self, module: Module | None, parts: list[str]) -> None:
        if module:
            self._pending += ((*found, True) for found in self.code.modules.resolve(module, parts))

    def _visit_name(self, module: Module, name: str, is_running: bool) -> None:
        statements = [each for each in module.bindings[name] if isinstance(each, ast.stmt)]
        for statement in statements:
            is_code = isinstance(statement, Definition | ast.ClassDef)
            runs = is_running and (is_code or not module.values)
            self._visit(self.code.piece(module, statement), runs)
        is_function = all(isinstance(each, Definition) for each in statements)
        if name in module.values and (module, name) not in self.values and not is_function:
            # It is walked in any case, since it may hold functions and files.
            plain = self._plain(_data(module.values[name], statements))
            counts = plain and self.code.is_steady(module, name)
            self.values[module, name] = self.summarise(plain) if counts else ""


def _definition(module: Module, code: CodeType) -> Definition | None:
    return module.definitions.get((code.co_firstlineno, code.co_name))


def _enclosed(function: Any) -> Iterable[object]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def _data(value: object, statements: list[ast.stmt]) -> object:
    """Of a class, the attributes that its body sets."""
    if not isinstance(value, type) or not isinstance(statements[-1], ast.ClassDef):
        return value
    assignments = (s for s in statements[-1].body if isinstance(s, ast.Assign | ast.AnnAssign))
    targets = (t for s in assignments for t in getattr(s, "targets", None) or [s.target])  # type: ignore[union-attr]
    attributes: Mapping[str, object] = vars(value)
    names = (t.id for t in targets if isinstance(t, ast.Name) and t.id != "pytestmark")
    return {name: attributes.get(name) for name in names}
