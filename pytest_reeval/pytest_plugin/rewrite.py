"""Turning the asserts of evals, and of their helpers, into checks.

Modules are imported as pytest would import them. Those that turn out to hold a selected eval are
then compiled again, and their functions get the new code. So other modules are never touched, and
it works under `--assert=plain` too.
"""

from __future__ import annotations

import ast
import gc
import inspect
from collections.abc import Iterable, Iterator
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import pytest

from pytest_reeval.attempt.checks import MAX_LABEL, Statement
from pytest_reeval.pytest_plugin.internals import add_introspection
from pytest_reeval.spec.text import one_line

# pytest leaves names that start with "@" out of --showlocals.
_STATEMENT, _CHECK = "@reeval_statement", "@reeval_check"

_TEMPLATE = """
with STATEMENT(SOURCE, NAMES, catchable=CATCHABLE) as CHECK:
    if CHECK.is_check:
        try:
            CHECK.label(MESSAGE)
        except Exception:
            pass
"""
_EFFECTS = (
    ast.Call,
    ast.Await,
    ast.NamedExpr,
    ast.Yield,
    ast.YieldFrom,
    ast.Lambda,
    ast.comprehension,
)


def record_asserts(paths: Iterable[str], config: pytest.Config) -> None:
    # The heap is the one place that has them all: methods, closures, and what decorators wrap.
    wanted: dict[str, list[FunctionType]] = {path: [] for path in paths}
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__code__.co_filename in wanted:
            wanted[each.__code__.co_filename].append(each)
    for path, functions in wanted.items():
        if functions and b"assert" in (source := Path(path).read_bytes()):
            _recompile(path, source, functions, config)


def _recompile(
    path: str, source: bytes, functions: list[FunctionType], config: pytest.Config
) -> None:
    namespace = functions[0].__globals__
    tree = _Checks(decode_source(source), namespace).visit(ast.parse(source, path))
    ast.fix_missing_locations(tree)
    if "@pytest_ar" in namespace:
        add_introspection(tree, source, path, config)
    module = compile(tree, path, "exec", dont_inherit=True, optimize=0)
    codes = {(code.co_qualname, code.co_firstlineno): code for code in _nested(module)}
    for function in functions:
        old = function.__code__
        if old.co_name != "<lambda>" and (new := codes.get((old.co_qualname, old.co_firstlineno))):
            function.__globals__[_STATEMENT] = Statement
            function.__code__ = new


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


class _Checks(ast.NodeTransformer):
    def __init__(self, source: str, namespace: dict[str, Any]) -> None:
        self._lines = source.encode().split(b"\n")
        self._namespace = namespace
        self._catchable = False

    def visit_Try(self, node: ast.Try) -> ast.AST:
        names = {
            n.id
            for h in node.handlers
            for n in ast.walk(h.type or ast.Name("Exception"))
            if isinstance(n, ast.Name)
        }
        catches = not names.isdisjoint({"AssertionError", "Exception", "BaseException"})
        return self._visit_block(node, catchable=catches or self._catchable)

    def visit_With(self, node: ast.With) -> ast.AST:
        calls = [
            item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)
        ]
        names = {ast.unparse(call.func).rpartition(".")[2] for call in calls}
        catches = not names.isdisjoint({"raises", "suppress"})
        return self._visit_block(
            node, catchable=catches or (self._catchable and "soft" not in names)
        )

    def _visit_block(self, node: ast.Try | ast.With, *, catchable: bool) -> ast.AST:
        body, node.body = node.body, []
        self.generic_visit(node)
        outer, self._catchable = self._catchable, catchable
        node.body = [self.visit(statement) for statement in body]
        self._catchable = outer
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        # A message is otherwise evaluated only on failure, so one with effects cannot be a label.
        is_label = node.msg and not any(isinstance(part, _EFFECTS) for part in ast.walk(node.msg))
        names = tuple({part.id: None for part in ast.walk(node.test) if isinstance(part, ast.Name)})
        block = ast.parse(_TEMPLATE).body[0]
        assert isinstance(block, ast.With)
        for part in ast.walk(block):
            ast.copy_location(part, node)
        _Fill(
            STATEMENT=ast.Name(_STATEMENT, ast.Load()),
            SOURCE=ast.Constant(one_line(self._source(node.test), MAX_LABEL)),
            NAMES=ast.Constant(names),  # type: ignore[arg-type]
            CATCHABLE=ast.Constant(self._catchable),
            MESSAGE=node.msg if is_label and node.msg else ast.Constant(None),
        ).visit(block)
        for name in self._unawaited_helpers(node.test):
            method = ast.Attribute(ast.Name(_CHECK, ast.Load()), "forgot_await", ast.Load())
            block.body.append(ast.Expr(ast.Call(method, [ast.Constant(name)], [])))
        block.body.append(node)
        return block

    def _source(self, node: ast.expr) -> str:
        lines = self._lines[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][node.col_offset :]
        return b" ".join(lines).decode()

    def _unawaited_helpers(self, test: ast.expr) -> Iterator[str]:
        """A coroutine is true, so `assert helper(c)` would pass without having run."""
        match test:
            case ast.Call(func=ast.Name(id=name)):
                yield from [name] * inspect.iscoroutinefunction(self._namespace.get(name))
            case ast.UnaryOp(operand=operand):
                yield from self._unawaited_helpers(operand)
            case ast.BoolOp(values=values):
                yield from (name for value in values for name in self._unawaited_helpers(value))


class _Fill(ast.NodeTransformer):
    def __init__(self, **values: ast.expr) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == "CHECK":
            node.id = _CHECK
        return self._values.get(node.id, node)
