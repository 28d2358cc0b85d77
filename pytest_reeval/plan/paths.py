"""The files that an eval's code names, worked out without running it.

Each expression comes to a list of the values that it may have. A part of a path that only an
attempt can know matches any name.
"""

from __future__ import annotations

import ast
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_reeval.plan.modules import Definition, Module, Modules, dotted_name
from pytest_reeval.plan.reach import Piece, own_variables, resolve
from pytest_reeval.spec.files import Directory, File

MAX_VALUES = 10_000
MAX_DEPTH = 30

_ANY = "\0"
_READERS = re.compile(r"open|(read|load)(_\w+)?")
_WRITERS = {"write_text", "write_bytes", "touch", "unlink", "mkdir"}
_COPIERS = {"copy", "copy2", "copyfile", "copytree", "move", "rmtree"}
_METHODS = {"resolve", "absolute", "joinpath", "with_name", "with_suffix", "format"}
_LISTERS = {"glob", "rglob", "iterdir"}
_FUNCTIONS: dict[str, Any] = {
    "Path": Path,
    "str": str,
    **{name: getattr(os.path, name) for name in ("join", "dirname", "abspath", "realpath")},
}


@dataclass(frozen=True)
class Named:
    read: frozenset[Path]
    """The files that the code reads."""

    read_in_attempts: frozenset[Path]
    written: frozenset[Path]

    hidden: frozenset[File | Directory]
    """What it may give to `c.seal`."""


class Calls:
    """The calls in some pieces of code. They are found once, for all the cases of an eval."""

    def __init__(self, modules: Modules, pieces: Mapping[Piece, bool]) -> None:
        self.modules, self.pieces = modules, pieces
        self.by_name: dict[str, list[tuple[ast.Call, _Scope]]] = {}
        self.functions: dict[str, list[_Scope]] = {}
        for piece in pieces:
            self._index(piece.node, _Scope(piece, None))

    def _index(self, node: ast.AST, scope: _Scope) -> None:
        if isinstance(node, Definition):
            scope = _Scope(scope.piece, node, scope)
            self.functions.setdefault(getattr(node, "name", ""), []).append(scope)
        elif isinstance(node, ast.Call):
            self.by_name.setdefault(_called(node), []).append((node, scope))
        for child in ast.iter_child_nodes(node):
            self._index(child, scope)

    def named(self, parameters: Mapping[str, object], folder: Path) -> Named:
        """`folder` is the eval's."""
        code = _Evaluator(self, parameters)
        read: dict[Path, bool] = {}
        written: set[Path] = set()
        hidden: set[File | Directory] = set()
        for name, calls in self.by_name.items():
            for call, scope in calls:
                if name in _WRITERS or name in _COPIERS or _READERS.fullmatch(name):
                    is_write, target = _access(name, call)
                    for path in _paths(code.values(target, scope), Path.cwd(), folder):
                        if is_write:
                            written.add(path)
                        elif os.path.isfile(path):
                            read[path] = read.get(path, False) or self.pieces[scope.piece]
                elif name in ("directory", "file") and "seal" in self.by_name:
                    hidden.update(code.declared(call, scope, folder))
                elif name == "seal":
                    given = _flattened(code.values(_argument(call, 1, "files"), scope))
                    paths = _paths(
                        (each for each in given if isinstance(each, Path)), folder, folder
                    )
                    hidden.update(map(_declaration, paths))
        kept = read.keys() - written
        in_attempts = frozenset(path for path in kept if read[path])
        return Named(frozenset(kept), in_attempts, frozenset(written), frozenset(hidden))


@dataclass(frozen=True, eq=False)
class _Scope:
    piece: Piece
    function: Definition | None
    outer: _Scope | None = None

    @cached_property
    def variables(self) -> frozenset[str]:
        return own_variables(self.function) if self.function else frozenset()

    @cached_property
    def sources(self) -> dict[str, list[tuple[ast.expr, bool]]]:
        """What each variable is set to, and whether it is rather set to each item of that."""
        found: dict[str, list[tuple[ast.expr, bool]]] = {}
        for node in ast.walk(self.function or self.piece.node):
            match node:
                case ast.Assign(targets=[*_, target], value=value):
                    is_item = not isinstance(target, ast.Name)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    is_item = False
                case (
                    ast.For(target=target, iter=value)
                    | ast.comprehension(target=target, iter=value)
                ):
                    is_item = True
                case _:
                    continue
            for name in ast.walk(target):
                if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                    found.setdefault(name.id, []).append((value, is_item))
        return found


class _Evaluator:
    def __init__(self, calls: Calls, parameters: Mapping[str, object]) -> None:
        self._calls = calls
        self._parameters = parameters
        self._known: dict[tuple[ast.AST, ast.AST], list[Any]] = {}
        self._depth = 0

    def declared(self, call: ast.Call, scope: _Scope, folder: Path) -> Iterator[File | Directory]:
        """What a call of `directory` or `file` declares."""
        options = {}
        for name in ("glob", "default_ignores"):
            if len(found := self.values(_argument(call, None, name), scope)) == 1:
                options[name] = found[0]
        given = self.values(_argument(call, 0, "path"), scope)
        for path in _paths(given, scope.piece.module.path.parent, folder):
            yield _declaration(path, **options)

    def values(self, node: ast.AST | None, scope: _Scope) -> list[Any]:
        if node is None or self._depth > MAX_DEPTH:
            return []
        if (key := (node, scope.piece.node)) not in self._known:
            self._known[key] = []
            self._depth += 1
            self._known[key] = list(itertools.islice(self._values(node, scope), MAX_VALUES))
            self._depth -= 1
        return self._known[key]

    def _values(self, node: ast.AST, scope: _Scope) -> Iterator[Any]:
        match node:
            case ast.Constant(value=value):
                yield value
            case ast.Name(id=name):
                yield from self._variable(name, scope)
            case ast.Attribute(value=ast.Name(id="request"), attr="param"):
                fixture = getattr(scope.function, "name", "")
                yield from [self._parameters[fixture]] if fixture in self._parameters else ()
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                for piece in self._calls.pieces:
                    if isinstance(piece.node, ast.ClassDef):
                        yield from self._assigned(name, _Scope(piece, None))
            case ast.Attribute(value=value, attr=name):
                parts = dotted_name(node)
                yield from self._global(scope.piece.module, parts, whole=True) if parts else ()
                yield from self._apply(lambda each: _attribute(each, name), [value], scope)
            case ast.Subscript(value=value, slice=key):
                if self.values(key, scope):
                    yield from self._apply(lambda each, key: each[key], [value, key], scope)
                else:
                    yield from _items(self.values(value, scope))
            case ast.BinOp(left=left, op=ast.Div() | ast.Add() as op, right=right):
                join = Path if isinstance(op, ast.Div) else "{}{}".format
                yield from self._apply(join, [left, right], scope)
            case ast.JoinedStr(values=pieces):
                yield from self._apply(lambda *each: "".join(map(str, each)), pieces, scope)
            case ast.FormattedValue(value=value, format_spec=None):
                yield from self.values(value, scope)
            case ast.IfExp(body=one, orelse=other):
                yield from (*self.values(one, scope), *self.values(other, scope))
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                yield [each for item in items for each in self.values(item, scope)]
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item) | ast.DictComp(value=item):
                yield self.values(item, scope)
            case ast.Call():
                yield from self._call(node, scope)

    def _call(self, call: ast.Call, scope: _Scope) -> Iterator[Any]:
        name, receiver = _called(call), getattr(call.func, "value", None)
        if receiver and name in _METHODS | _LISTERS:

            def method(value: Any, *arguments: Any) -> Any:
                if not isinstance(value, str | Path) or _ANY in f"{value}{arguments}" * (
                    name in _LISTERS
                ):
                    raise TypeError
                result = getattr(value, name)(*arguments)
                return list(itertools.islice(result, MAX_VALUES)) if name in _LISTERS else result

            yield from self._apply(method, [receiver, *call.args], scope)
        elif name in _FUNCTIONS:
            yield from self._apply(_FUNCTIONS[name], call.args, scope)
        elif name in ("sorted", "list", "tuple") and call.args:
            yield from self.values(call.args[0], scope)
        else:
            yield from self._returned(name)

    def _apply(self, function: Any, nodes: list[Any], scope: _Scope) -> Iterator[Any]:
        choices = (self.values(node, scope) or [_ANY] for node in nodes)
        for arguments in itertools.islice(itertools.product(*choices), MAX_VALUES):
            with suppress(TypeError, ValueError, LookupError, AttributeError, OSError):
                yield function(*arguments)

    def _variable(self, name: str, scope: _Scope) -> Iterator[Any]:
        if name in scope.variables:
            yield from self._assigned(name, scope)
            yield from self._passed(name, scope)
        elif scope.outer:
            yield from self._variable(name, scope.outer)
        elif name == "__file__":
            yield str(scope.piece.module.path)
        else:
            yield from list(self._global(scope.piece.module, [name])) or self._assigned(name, scope)

    def _assigned(self, name: str, scope: _Scope) -> Iterator[Any]:
        for source, is_item in scope.sources.get(name, ()):
            found = self.values(source, scope)
            yield from _items(found) if is_item else found

    def _passed(self, name: str, scope: _Scope) -> Iterator[Any]:
        """An argument: what callers pass and its default, or else a parameter or a fixture."""
        assert scope.function
        signature = scope.function.args
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(names[::-1], signature.defaults[::-1], strict=False))
        names = names[1:] if names[:1] in (["self"], ["cls"]) else names
        callers = self._calls.by_name.get(getattr(scope.function, "name", ""), ())
        for call, caller in callers:
            given = _argument(call, names.index(name) if name in names else None, name)
            yield from (
                self.values(given, caller) if given else self.values(defaults.get(name), scope)
            )
        if not callers:
            is_fixture = name in self._calls.functions
            yield from self._returned(name) if is_fixture else self._parameter(name)

    def _parameter(self, name: str) -> list[object]:
        return [self._parameters[name]] if name in self._parameters else []

    def _returned(self, function: str) -> Iterator[Any]:
        for scope in self._calls.functions.get(function, ()):
            assert scope.function
            for node in ast.walk(scope.function):
                if isinstance(node, ast.Return | ast.Yield):
                    yield from self.values(node.value, scope)

    def _global(self, start: Module, parts: list[str], *, whole: bool = False) -> Iterator[Any]:
        for module, name in resolve(self._calls.modules, start, parts):
            if not module or (whole and name != parts[-1]):
                continue
            if name in module.values:
                yield module.values[name]
                continue
            for statement in module.bindings[name]:
                if isinstance(statement, ast.Assign):
                    yield from self._assigned(name, _Scope(Piece(module, statement), None))


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _argument(call: ast.Call, position: int | None, name: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg == name), None)


def _access(name: str, call: ast.Call) -> tuple[bool, ast.expr | None]:
    """Whether a call writes to a file, and the expression that names the file."""
    receiver = getattr(call.func, "value", None)
    if name in _COPIERS:
        return True, call.args[-1] if call.args else None
    is_method = receiver and dotted_name(receiver) not in (["io"], ["gzip"], ["codecs"])
    if name == "open":
        mode = getattr(_argument(call, 0 if is_method else 1, "mode"), "value", "r")
        return bool(set(str(mode)) & set("wax+")), receiver if is_method else _argument(
            call, 0, "file"
        )
    if name in _WRITERS or name in ("read_text", "read_bytes"):
        return name in _WRITERS, receiver or _argument(call, 0, "path")
    return False, _argument(call, 0, "path")


def _attribute(value: object, name: str) -> object:
    """A property is code, and is not run."""
    if isinstance(value, Path) or not isinstance(getattr(type(value), name, None), property):
        return getattr(value, name)
    raise AttributeError(name)


def _items(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from [*value, *value.values()] if isinstance(value, dict) else value


def _flattened(values: Iterable[Any], depth: int = 3) -> list[Any]:
    values = list(values)
    return values + _flattened(_items(values), depth - 1) if depth else values


def _paths(values: Iterable[Any], start: Path, folder: Path) -> Iterator[Path]:
    """A pattern that could match anything beside the eval, or above it, says nothing."""
    for value in values:
        if not isinstance(value, str | Path) or not (text := str(value)) or text[0] == _ANY:
            continue
        text = os.path.normpath(os.path.join(start, text.replace(_ANY, "\1")))
        known, wildcard, rest = text.partition("\1")
        if not wildcard:
            yield Path(text)
        elif rest.strip("\1/") or not (known.endswith("/") and folder.is_relative_to(known)):
            found = glob.glob(glob.escape(text).replace("\1", "*"))
            yield from (Path(each) for each in found if "__pycache__" not in each)


def _declaration(path: Path, glob: Any = (), default_ignores: Any = True) -> File | Directory:
    if not os.path.isdir(path):
        return File.model_construct(path=path)
    patterns = (glob,) if isinstance(glob, str) else tuple(map(str, glob))
    return Directory.model_construct(path=path, glob=patterns, default_ignores=default_ignores)
