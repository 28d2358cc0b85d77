"""Pieces of the project's code, and the names that each of them uses."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_reeval.plan.fingerprints.modules import Definition, Imported, Module, dotted_name


@dataclass(frozen=True, eq=False)
class Piece:
    """A function, or one of a module's statements."""

    module: Module
    node: ast.AST

    @functools.cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @functools.cached_property
    def has_a_set(self) -> bool:
        """The order of a set's items differs between processes."""
        return any(isinstance(node, ast.Set | ast.SetComp) for node in ast.walk(self.node))

    @functools.cached_property
    def uses(self) -> list[tuple[list[str], list[Imported]]]:
        """Each dotted name in it, with the imports in a function that give it its meaning."""
        is_function = isinstance(self.node, Definition | ast.ClassDef)
        imports = list(self.module.imports_in(self.node)) if is_function else []
        return [
            (parts, [imported for name, imported in imports if name == parts[0]])
            for parts in _names(self.node, frozenset())
        ]


def piece_of(module: Module, node: ast.AST, is_a_value: bool = False) -> Piece:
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
