"""All that an eval reaches in the project: code, and the values that importing it gave."""

from __future__ import annotations

import ast
import copy
import enum
import functools
import inspect
import os
import re
import string
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from pytest_reeval.plan.modules import Definition, Imported, Module, Modules, dotted_name
from pytest_reeval.spec.declared import Declared
from pytest_reeval.spec.files import Directory, File

MAX_DEPTH = 40

_VARIES = re.compile(
    r"(time|random|uuid|secrets|tempfile|socket|platform|sys|getpass|threading|subprocess|faker"
    r"|numpy\.random|shutil\.which|os\.(getpid|urandom|cpu_count)|set|frozenset|hash|id)(\.|$)"
    r"|.*\.(now|utcnow|today|home|expanduser|cwd|getcwd)$"
)
"""What gives another result in each process or on each machine, though no input has changed."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A function, or one of a module's statements."""

    module: Module
    node: ast.AST

    @functools.cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @functools.cached_property
    def uses(self) -> list[tuple[list[str], list[Imported]]]:
        """Each dotted name in it, with the imports in a function that give it its meaning."""
        is_function = isinstance(self.node, Definition | ast.ClassDef)
        imports = list(self.module.imports_in(self.node)) if is_function else []
        return [
            (parts, [imported for name, imported in imports if name == parts[0]])
            for parts in _names(self.node, frozenset())
        ]


@dataclass
class Reach:
    """It grows with each value that is given to `add`."""

    modules: Modules
    summarise: Callable[[object], str]

    pieces: dict[Piece, bool] = field(default_factory=dict)
    """True for one that runs in an attempt, and false for one that has run on import."""

    values: dict[tuple[Module, str], str] = field(default_factory=dict)
    files: list[File | Directory] = field(default_factory=list)
    _functions: set[object] = field(default_factory=set)

    def add(self, value: object, depth: int = 0, within: frozenset[int] = frozenset()) -> object:
        """Returns the value as JSON that is the same in any process."""
        if value is None or isinstance(value, str | int | float):
            return value
        if depth > MAX_DEPTH or id(value) in within:
            return "..."
        add = functools.partial(self.add, depth=depth + 1, within=within | {id(value)})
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
                self._follow(self.modules.of(vars(value)), [], is_running=True)
            case type():
                home = self.modules.of(getattr(sys.modules.get(value.__module__), "__dict__", {}))
                self._follow(home, value.__qualname__.split("."), is_running=True)
            case _ if inspect.ismethod(value):
                return add((value.__func__, type(value.__self__)))
            case _ if inspect.isfunction(value):
                return self._add_function(value, add)
            case _ if self._has_fields(value):
                slots = (name for name in getattr(type(value), "__slots__", ()) if name[:1] != "_")
                fields = {name: getattr(value, name, None) for name in slots}
                return add((type(value), fields | getattr(value, "__dict__", {})))
        return None

    def texts(self) -> list[str]:
        named = (f"{name} = {digest}" for (_, name), digest in self.values.items())
        return sorted({*(piece.text for piece in self.pieces), *named})

    def _has_fields(self, value: object) -> bool:
        if is_dataclass(value) or isinstance(value, BaseModel | SimpleNamespace | string.Template):
            return True
        return bool(
            self.modules.of(getattr(sys.modules.get(type(value).__module__), "__dict__", {}))
        )

    def _add_function(self, function: Any, add: Callable[[object], object]) -> object:
        module, code = self.modules.of(function.__globals__), function.__code__
        if function not in self._functions:
            self._functions.add(function)
            add(getattr(function, "__wrapped__", None))
            if module and (node := _definition(module, code)):
                self._visit(_piece(module, node, True), is_running=True)
        # What a decorator or a factory of evals was given.
        return add(_enclosed(function)) if module else None

    def _visit(self, piece: Piece, *, is_running: bool) -> None:
        if self.pieces.get(piece) in (True, is_running):
            return
        self.pieces[piece] = is_running
        for parts, imports in piece.uses:
            for imported in imports:
                found = self.modules.find(
                    ".".join([imported.dotted, *parts[1:]]), is_imported=False
                )
                self._follow(*found or (None, []), is_running=is_running)
            if not imports:
                self._follow(piece.module, parts, is_running=is_running)

    def _follow(self, start: Module | None, parts: list[str], *, is_running: bool) -> None:
        for module, name in resolve(self.modules, start, parts) if start else ():
            if isinstance(module, Module):
                self._visit_name(module, name, is_running)

    def _visit_name(self, module: Module, name: str, is_running: bool) -> None:
        statements = [each for each in module.bindings[name] if isinstance(each, ast.stmt)]
        for statement in statements:
            is_code = isinstance(statement, Definition | ast.ClassDef)
            runs = is_running and (is_code or not module.values)
            self._visit(_piece(module, statement), is_running=runs)
        if name in module.values and (module, name) not in self.values:
            self.values[module, name] = ""
            value = _data(module.values[name], statements)
            varies = _varies(self.modules, module, name)
            # It is walked in any case, since it may hold functions and files.
            plain = None if all(isinstance(s, Definition) for s in statements) else self.add(value)
            self.values[module, name] = "" if varies else self.summarise(plain)


def resolve(
    modules: Modules, module: Module, parts: list[str], seen: frozenset[object] = frozenset()
) -> Iterator[tuple[Module | None, str]]:
    """Where a dotted name is set: a module and a name in it, or else a library's dotted name.

    With no parts, all that the module has.
    """
    if (key := (module, *parts)) in seen or len(seen) > MAX_DEPTH:
        return
    if not parts:
        for name in module.bindings.keys() - {"*"}:
            yield from resolve(modules, module, [name], seen | {key})
        return
    name, *rest = parts
    bound = module.bindings.get(name, [])
    imports = [(each, rest) for each in bound if isinstance(each, Imported)]
    if len(imports) < len(bound):
        yield module, name
    if not bound:
        yield None, ".".join(parts)
        imports = [
            (each, parts) for each in module.bindings.get("*", ()) if isinstance(each, Imported)
        ]
    for imported, attributes in imports:
        dotted = ".".join([imported.dotted, *attributes])
        if found := modules.find(dotted, is_imported=bool(module.values)):
            yield from resolve(modules, *found, seen | {key})
        else:
            yield None, dotted


@functools.lru_cache(maxsize=4096)
def _varies(modules: Modules, module: Module, name: str) -> bool:
    """Whether its value comes of the clock, of chance or of the machine. Its code still counts."""
    pending, seen = [(module, name)], set()
    while pending:
        home, name = key = pending.pop()
        if key in seen:
            continue
        seen.add(key)
        for statement in home.bindings[name]:
            if isinstance(statement, Imported):
                continue
            piece = _piece(home, statement)
            is_unordered = any(isinstance(n, ast.Set | ast.SetComp) for n in ast.walk(piece.node))
            if is_unordered or "'PYTEST_" in piece.text:
                return True
            for parts, imports in piece.uses:
                local = [(None, ".".join([each.dotted, *parts[1:]])) for each in imports]
                for other, found in local or resolve(modules, home, parts):
                    if other:
                        pending.append((other, found))
                    elif _VARIES.match(found):
                        return True
    return False


@functools.lru_cache(maxsize=4096)
def _piece(module: Module, node: ast.AST, is_a_value: bool = False) -> Piece:
    """Markers have parts of their own in a fingerprint, and a class's other tests are not used."""
    if isinstance(node, ast.ClassDef):
        node = copy.copy(node)
        node.body = [each for each in node.body if not _is_for_pytest(each)] or [ast.Pass()]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        node = copy.copy(node)
        kept = (each for each in node.decorator_list if not _is_a_marker(module, each))
        # A function that is given as a value has been decorated already.
        node.decorator_list = [] if is_a_value else list(kept)
    return Piece(module, node)


def _is_a_marker(module: Module, decorator: ast.expr) -> bool:
    parts = dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator)
    value = module.values.get(parts[0]) if parts else None
    return "mark" in parts or type(value).__name__ == "MarkDecorator"


def _is_for_pytest(statement: ast.stmt) -> bool:
    is_a_test = getattr(statement, "name", "").lower().startswith("test")
    return is_a_test or ["pytestmark"] in map(dotted_name, getattr(statement, "targets", ()))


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


def _names(node: ast.AST, local: frozenset[str]) -> Iterator[list[str]]:
    """The dotted names that are read, but for those of a function's own variables."""
    if parts := dotted_name(node):
        if parts[0] not in local:
            yield parts
        return
    inner = local | own_variables(node) if isinstance(node, Definition) else local
    for child in ast.iter_child_nodes(node):
        # A default is worked out where the function is defined.
        yield from _names(child, local if isinstance(child, ast.arguments) else inner)


def own_variables(function: Definition) -> frozenset[str]:
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    arguments = {n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg)}
    shared = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
    return frozenset((stored | arguments) - shared)
