"""Pieces of the project's code, and what each of them uses."""

from __future__ import annotations

import ast
import copy
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_reeval.plan.fingerprints.modules import Definition, Module, Modules, dotted_name

Global = tuple[Module, str]
"""A name at the top level of one of the project's modules."""

_VARIES = re.compile(
    r"(time|random|uuid|secrets|tempfile|socket|platform|sys|getpass|threading|subprocess|faker"
    r"|numpy\.random|shutil\.which|os\.(getpid|urandom|cpu_count)|set|frozenset|hash|id)(\.|$)"
    r"|.*\.(now|utcnow|today|home|expanduser|cwd|getcwd)$"
)
_ATTEMPT_NUMBER = re.compile(r"\.n\b|\brequest\.node\b|\bfaker\b")
_LOADS = re.compile(r"(?i)read|load|open|glob|dir|walk|file|env|pars|templ|config|setting|import_")


@dataclass(frozen=True, eq=False)
class Piece:
    """A function, or one of a module's statements."""

    module: Module
    node: ast.AST

    @functools.cached_property
    def text(self) -> str:
        return ast.unparse(self.node)


@dataclass(frozen=True)
class PieceUses:
    """What one piece of code uses directly."""

    globals: list[Global]
    uses_a_library: bool
    loads: bool
    reads_attempt_number: bool
    reads_pytest_variable: bool

    varies: bool
    """Whether it may give another result in each process, though no input has changed."""


class ProjectCode:
    """What is known of the project's code, for all the evals that reach it."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.piece = functools.cache(_piece_of)
        self.uses = functools.cache(self._uses)

    def _uses(self, piece: Piece) -> PieceUses:
        used = dict.fromkeys(self._used_by(piece))
        of_libraries = [name for module, name in used if not module]
        # The order of a set's items differs between processes.
        has_a_set = any(isinstance(node, ast.Set | ast.SetComp) for node in ast.walk(piece.node))
        return PieceUses(
            globals=[(module, name) for module, name in used if module],
            uses_a_library=any("." in name for name in of_libraries),
            loads=bool(_LOADS.search(piece.text)),
            reads_attempt_number=bool(_ATTEMPT_NUMBER.search(piece.text)),
            reads_pytest_variable="'PYTEST_" in piece.text,
            varies=has_a_set or any(map(_VARIES.match, of_libraries)),
        )

    def _used_by(self, piece: Piece) -> Iterator[tuple[Module | None, str]]:
        is_function = isinstance(piece.node, Definition | ast.ClassDef)
        imports: dict[str, list[str]] = {}
        for name, imported in piece.module.imports_in(piece.node) if is_function else ():
            imports.setdefault(name, []).append(imported.dotted)
        for first, *rest in dict.fromkeys(map(tuple, _names(piece.node, frozenset()))):
            if first not in imports:
                yield from self.modules.resolve(piece.module, [first, *rest])
            for source in imports.get(first, ()):
                dotted = ".".join([source, *rest])
                found = self.modules.find(dotted, is_imported=False)
                yield from self.modules.resolve(*found) if found else [(None, dotted)]


def _piece_of(module: Module, node: ast.AST, is_a_value: bool = False) -> Piece:
    """Make a piece without its markers, which have their own digests, or a class's other tests."""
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
    """Yield the dotted names that are read, except those of a function's own variables."""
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
