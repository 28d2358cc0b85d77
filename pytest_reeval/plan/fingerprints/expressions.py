"""The values that an expression in an eval's code may have, worked out without running it.

Only what builds a path is understood. `UNKNOWN` stands for a part that only an attempt can know.
"""

from __future__ import annotations

import ast
import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_reeval.plan.fingerprints.modules import Definition, Module, Modules, dotted_name
from pytest_reeval.plan.fingerprints.pieces import Piece, own_variables

MAX_VALUES = 10_000
MAX_DEPTH = 30

UNKNOWN = "\0"
_METHODS = {"resolve", "absolute", "joinpath", "with_name", "with_suffix", "format"}
_LISTERS = {"glob", "rglob", "iterdir"}
_FUNCTIONS: dict[str, Any] = {
    "Path": Path,
    "str": str,
    "cwd": Path.cwd,
    "getcwd": os.getcwd,
    **{name: getattr(os.path, name) for name in ("join", "dirname", "abspath", "realpath")},
}


class CallsInCode:
    """The calls in some pieces of code. They are found once, for all the cases of an eval."""

    def __init__(self, modules: Modules, pieces: Mapping[Piece, bool]) -> None:
        self.modules, self.pieces = modules, pieces
        self.by_name: dict[str, list[tuple[ast.Call, Namespace]]] = {}
        self.functions: dict[str, list[Namespace]] = {}
        self.variable_reads: list[tuple[ast.expr, Namespace]] = []
        """What names the variable in each `os.environ[...]` and `os.getenv(...)`."""

        for piece in pieces:
            self._index(piece.node, Namespace(piece, None))

    def _index(self, node: ast.AST, scope: Namespace) -> None:
        if isinstance(node, Definition):
            scope = Namespace(scope.piece, node, scope)
            self.functions.setdefault(getattr(node, "name", ""), []).append(scope)
        elif isinstance(node, ast.Call):
            self.by_name.setdefault(_called(node), []).append((node, scope))
        if name := _variable_read(node):
            self.variable_reads.append((name, scope))
        for child in ast.iter_child_nodes(node):
            self._index(child, scope)


@dataclass(frozen=True, eq=False)
class Namespace:
    piece: Piece
    function: Definition | None
    outer: Namespace | None = None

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


class Evaluator:
    def __init__(
        self,
        calls: CallsInCode,
        parameters: Mapping[str, object],
        root: Path | None = None,
        limit: int = MAX_VALUES,
    ) -> None:
        """`limit` is how many values of one expression are worked out."""
        self._limit = limit
        self._calls = calls
        self._root = root
        self._parameters = parameters
        self._known: dict[tuple[ast.AST, ast.AST], list[Any]] = {}
        self._depth = 0

    def values(self, node: ast.AST | None, scope: Namespace) -> list[Any]:
        if node is None or self._depth > MAX_DEPTH:
            return []
        if (key := (node, scope.piece.node)) not in self._known:
            self._known[key] = []
            self._depth += 1
            self._known[key] = list(itertools.islice(self._values(node, scope), self._limit))
            self._depth -= 1
        return self._known[key]

    def packages(self, node: ast.AST | None, scope: Namespace) -> list[Path]:
        """The folders of the project's packages that an expression names."""
        imported = scope.piece.module.values.get(getattr(node, "id", ""))
        names = [*self.values(node, scope), getattr(imported, "__name__", "")]
        return [folder for name in names if (folder := self._calls.modules.folder(str(name)))]

    def _values(self, node: ast.AST, scope: Namespace) -> Iterator[Any]:
        match node:
            case ast.Constant(value=value):
                yield value
            case ast.Name(id=name):
                yield from self._variable(name, scope)
            case ast.Attribute(value=ast.Name(id="request"), attr="param"):
                fixture = getattr(scope.function, "name", "")
                yield from [self._parameters[fixture]] if fixture in self._parameters else ()
            case ast.Attribute(value=ast.Name(id="request"), attr="path" | "fspath"):
                yield from {piece.module.path for piece in self._calls.pieces}
            case ast.Attribute(attr="rootpath" | "rootdir") if self._root:
                # pytest's root may lie above the folder that has our config.
                yield from (self._root, *self._root.parents[:2])
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                for piece in self._calls.pieces:
                    if isinstance(piece.node, ast.ClassDef):
                        yield from self._assigned(name, Namespace(piece, None))
            case ast.Attribute(value=value, attr=name):
                parts = dotted_name(node)
                yield from self._global(scope.piece.module, parts, whole=True) if parts else ()
                yield from self._apply(lambda each: _attribute(each, name), [value], scope)
            case ast.Subscript(value=value, slice=key):
                if self.values(key, scope):
                    yield from self._apply(lambda each, key: each[key], [value, key], scope)
                else:
                    yield from items_of(self.values(value, scope))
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

    def _call(self, call: ast.Call, scope: Namespace) -> Iterator[Any]:
        name, receiver = _called(call), getattr(call.func, "value", None)
        if dotted_name(call.func) in (["glob"], ["glob", "glob"], ["glob", "iglob"]):
            yield from self._apply(_matching, call.args, scope)
        elif name == "files" and (folders := self.packages(argument(call, 0, "anchor"), scope)):
            yield from folders
        elif receiver and name in _METHODS | _LISTERS:

            def method(value: Any, *arguments: Any) -> Any:
                if not isinstance(value, str | Path) or UNKNOWN in f"{value}{arguments}" * (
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

    def _apply(self, function: Any, nodes: list[Any], scope: Namespace) -> Iterator[Any]:
        choices = (self.values(node, scope) or [UNKNOWN] for node in nodes)
        for arguments in itertools.islice(itertools.product(*choices), self._limit):
            # The values are the user's, and so may be what they raise.
            with suppress(Exception):
                yield function(*arguments)

    def _variable(self, name: str, scope: Namespace) -> Iterator[Any]:
        if name in scope.variables:
            yield from self._assigned(name, scope)
            yield from self._passed(name, scope)
        elif scope.outer:
            yield from self._variable(name, scope.outer)
        elif name == "__file__":
            yield str(scope.piece.module.path)
        elif name in ("__name__", "__package__"):
            yield scope.piece.module.values.get(name, "")
        else:
            yield from list(self._global(scope.piece.module, [name])) or self._assigned(name, scope)

    def _assigned(self, name: str, scope: Namespace) -> Iterator[Any]:
        for source, is_item in scope.sources.get(name, ()):
            found = self.values(source, scope)
            yield from items_of(found) if is_item else found

    def _passed(self, name: str, scope: Namespace) -> Iterator[Any]:
        """An argument: what callers pass and its default, or else a parameter or a fixture."""
        assert scope.function
        signature = scope.function.args
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(names[::-1], signature.defaults[::-1], strict=False))
        names = names[1:] if names[:1] in (["self"], ["cls"]) else names
        callers = self._calls.by_name.get(getattr(scope.function, "name", ""), ())
        for call, caller in callers:
            given = argument(call, names.index(name) if name in names else None, name)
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
        for module, name in self._calls.modules.resolve(start, parts):
            if not module or (whole and name != parts[-1]):
                continue
            if name in module.values:
                yield module.values[name]
                continue
            for statement in module.bindings[name]:
                if isinstance(statement, ast.Assign):
                    yield from self._assigned(name, Namespace(Piece(module, statement), None))


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _variable_read(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Subscript(value=value, slice=name, ctx=ast.Load()):
            return name if dotted_name(value)[-1:] == ["environ"] else None
        case ast.Call(func=function, args=[name, *_]):
            parts = dotted_name(function)
            return name if parts[-1:] == ["getenv"] or parts[-2:] == ["environ", "get"] else None
    return None


def _matching(pattern: str) -> list[str]:
    return list(itertools.islice(glob.iglob(pattern, recursive=True), MAX_VALUES))


def argument(call: ast.Call, position: int | None, name: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg == name), None)


def _attribute(value: object, name: str) -> object:
    """A property is code, and is not run."""
    if isinstance(value, Path) or not isinstance(getattr(type(value), name, None), property):
        return getattr(value, name)
    raise AttributeError(name)


def items_of(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from [*value, *value.values()] if isinstance(value, dict) else value
