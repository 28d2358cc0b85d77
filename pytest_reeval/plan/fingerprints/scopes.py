"""The scopes in an eval's code, and an index of its calls and functions."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_reeval.plan.fingerprints.modules import Definition, Module, Modules, dotted_name
from pytest_reeval.plan.fingerprints.pieces import Piece, ProjectCode, own_variables

COMMON_NAME_MODULES = 8
"""A name is common if more modules than this define it or call it."""


@dataclass(frozen=True, eq=False)
class Namespace:
    """The variables of a function, or with no function those at the top of a piece of code."""

    piece: Piece
    function: Definition | None = None
    outer: Namespace | None = None

    @property
    def name(self) -> str:
        return getattr(self.function, "name", "")

    @cached_property
    def variables(self) -> frozenset[str]:
        return own_variables(self.function) if self.function else frozenset()

    @cached_property
    def arguments(self) -> set[str]:
        nodes = ast.walk(self.function.args) if self.function else ()
        return {node.arg for node in nodes if isinstance(node, ast.arg)}

    @cached_property
    def results(self) -> list[ast.expr | None]:
        """The expressions that the function returns or yields."""
        nodes = ast.walk(self.function or self.piece.node)
        return [node.value for node in nodes if isinstance(node, ast.Return | ast.Yield)]

    @cached_property
    def sources(self) -> dict[str, list[tuple[ast.expr, bool]]]:
        """The expressions that set each variable. True means that it gets each of their items."""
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


CallInScope = tuple[ast.Call, Namespace]


class PieceIndex:
    """The calls and functions in one piece of code. All the evals that reach it share them."""

    def __init__(self, code: ProjectCode, piece: Piece) -> None:
        self.top = Namespace(piece)
        used = (module for module, _ in code.uses(piece).globals)
        self.modules_used = list(dict.fromkeys([piece.module, *used]))
        self.calls: list[CallInScope] = []
        self.functions: list[Namespace] = []
        self.variable_reads: list[tuple[ast.expr, Namespace]] = []
        """The expression that names the variable in each `os.environ[...]` and `os.getenv()`."""

        self._add(piece.node, self.top)

    def _add(self, node: ast.AST, scope: Namespace) -> None:
        if isinstance(node, Definition):
            scope = Namespace(scope.piece, node, scope)
            self.functions.append(scope)
        elif isinstance(node, ast.Call):
            self.calls.append((node, scope))
        if name := _variable_read(node):
            self.variable_reads.append((name, scope))
        for child in ast.iter_child_nodes(node):
            self._add(child, scope)


class CodeIndex:
    """Matches the calls in all the code that an eval reaches with the functions that they may call.

    Types are not known, so a call matches every function of its name. If that name is common, such
    as `get`, it matches only those in its own module and in the modules that its code uses.
    """

    def __init__(
        self, pieces: Iterable[PieceIndex], start: Container[object], modules: Modules, root: Path
    ) -> None:
        """`start` has the pieces that pytest calls, which are the eval and its fixtures."""
        self.pieces, self.start, self.modules, self.root = list(pieces), start, modules, root
        self.calls: dict[str, list[CallInScope]] = defaultdict(list)
        self.functions: dict[tuple[Module, str], list[Namespace]] = defaultdict(list)
        self.classes_with: dict[tuple[Module, str], list[Namespace]] = defaultdict(list)
        """The classes of a module that assign a name."""

        self.fixtures: dict[str, list[Module]] = defaultdict(list)
        self._modules_with: dict[str, dict[Module, None]] = defaultdict(dict)
        self._modules_used = {each.top.piece: each.modules_used for each in self.pieces}
        for piece in self.pieces:
            self._add(piece)

    def _add(self, piece: PieceIndex) -> None:
        module, node = piece.top.piece.module, piece.top.piece.node
        for call, scope in piece.calls:
            self.calls[called_name(call)].append((call, scope))
            self._modules_with[called_name(call)][module] = None
        for scope in piece.functions:
            self.functions[module, scope.name].append(scope)
            self._modules_with[scope.name][module] = None
        for name in piece.top.sources if isinstance(node, ast.ClassDef) else ():
            self.classes_with[module, name].append(piece.top)
            self._modules_with[name][module] = None
        if piece.top.piece in self.start:
            self.fixtures[piece.functions[0].name].append(module)

    @cached_property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(each.top.piece.module.path for each in self.pieces))

    @cached_property
    def callers(self) -> dict[tuple[Module, str], list[CallInScope]]:
        """The calls that match a module's functions of one name."""
        found = defaultdict(list)
        for call, scope in self.all_calls():
            for module in self.defining(name := called_name(call), scope):
                found[module, name].append((call, scope))
        return found

    def candidates(self, name: str, scope: Namespace) -> Iterable[Module]:
        """Return the modules whose function or attribute a name in this scope may stand for."""
        modules = self._modules_with.get(name, ())
        if len(modules) <= COMMON_NAME_MODULES:
            return modules
        return self._modules_used.get(scope.piece, [scope.piece.module])

    def defining(self, name: str, scope: Namespace) -> list[Module]:
        """Return the modules with a function that a call of this name matches."""
        return [each for each in self.candidates(name, scope) if (each, name) in self.functions]

    def all_calls(self) -> Iterator[CallInScope]:
        """Yield the calls in the order of the pieces, so that the eval's own come first."""
        for piece in self.pieces:
            yield from piece.calls


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def argument(call: ast.Call, position: int | None, name: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg == name), None)


def _variable_read(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Subscript(value=value, slice=name, ctx=ast.Load()):
            return name if dotted_name(value)[-1:] == ["environ"] else None
        case ast.Call(func=function, args=[name, *_]):
            parts = dotted_name(function)
            return name if parts[-1:] == ["getenv"] or parts[-2:] == ["environ", "get"] else None
    return None
