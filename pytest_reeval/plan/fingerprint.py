"""What a cell is, in parts, so that a change between two runs can be named.

A digest is the same in any checkout, and ignores comments and layout. The parts that need a
sandbox (the environment, the image and the agent's version) are added from the attempts.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.plan.locate import path_in
from pytest_reeval.plan.slots import EvalPlan
from pytest_reeval.results.record import Eval

_INCIDENTAL = {"id", "base_url", "host", "max_concurrent", "start_timeout"}
"""Options that say where and how fast, and not what."""

_Function = ast.FunctionDef, ast.AsyncFunctionDef


@dataclass(frozen=True)
class Source:
    case: EvalPlan
    functions: tuple[Callable[..., object], ...]
    """The eval, and its fixtures."""

    parameters: Mapping[str, object]


def add_fingerprints(evals: Iterable[Eval], sources: Iterable[Source], root: Path) -> None:
    code = functools.cache(_code_digest)
    declared = functools.cache(_declared)
    for case, source in zip(evals, sources, strict=True):
        # A config that is named by a flag need not be above its evals.
        home = root if path_in(root, source.case.folder) else source.case.folder
        digests = [digest for function in source.functions if (digest := code(function, home))]
        written = _digest(digests, source.parameters)
        plans = {plan.key: plan for plan in source.case.plan.cells}
        for cell in case.cells:
            parts = declared(plans[cell.key])
            cell.fingerprint = parts | {"eval": _digest(written, parts["eval"])}


def _declared(cell: CellPlan) -> dict[str, str]:
    return {
        "eval": _digest(cell.options.timeout, cell.recipe.env, cell.recipe.egress),
        "harness": _digest(cell.harness),
        "sandbox": _digest(cell.sandbox),
        "judge": _digest(cell.options.judge),
    }


def _code_digest(function: Callable[..., object], root: Path) -> str:
    """Of a function and all that it uses in the project. Empty if it is not the project's own."""
    texts = list(_sources(function, root))
    return _digest(texts) if texts else ""


def _sources(function: Callable[..., object], root: Path) -> Iterator[str]:
    function = inspect.unwrap(function)
    path = _own_file(function, root)
    if not path or not (
        definition := _module(path).functions.get(function.__code__.co_firstlineno)
    ):
        return
    # Markers are left out: what they declare has parts of its own.
    pending, seen = [*definition.body], set[str]()
    while pending:
        yield ast.unparse(statement := pending.pop())
        names = sorted(
            {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} - seen
        )
        seen.update(names)
        for name in names:
            pending += _module(path).bindings.get(name, ())
            if (other := _own_file(function.__globals__.get(name), root)) and other != path:
                yield _module(other).text


class _Module:
    def __init__(self, path: Path) -> None:
        self._tree = ast.parse(path.read_bytes())
        self.functions: dict[int, ast.FunctionDef | ast.AsyncFunctionDef] = {}
        """By their first line, which is that of the first decorator."""

        self.bindings: dict[str, list[ast.stmt]] = {}
        for statement in self._tree.body:
            for node in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
                for each in ast.walk(node) if not isinstance(node, _Function) else [node]:
                    if isinstance(each, _Function):
                        self.functions[[*each.decorator_list, each][0].lineno] = each
            for name in _bound_by(statement):
                self.bindings.setdefault(name, []).append(statement)

    @functools.cached_property
    def text(self) -> str:
        return ast.unparse(self._tree)


def _module(path: Path) -> _Module:
    return _parsed(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=64)
def _parsed(path: Path, modified: int) -> _Module:
    return _Module(path)


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (*_Function, ast.ClassDef)):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _own_file(value: object, root: Path) -> Path | None:
    with suppress(TypeError, OSError):
        path = Path(inspect.getfile(value))  # type: ignore[arg-type]
        if path.suffix == ".py" and not is_library(path) and path_in(root, path):
            return path
    return None


def is_library(path: Path) -> bool:
    """A project may hold a conda environment, and xdist copies pytest into a remote worker's."""
    modules = filter(None, map(sys.modules.get, ("os", "pytest", "_pytest")))
    folders = (Path(inspect.getfile(module)).parent for module in modules)
    return "site-packages" in path.parts or any(map(path.is_relative_to, folders))


def _digest(*values: object) -> str:
    text = json.dumps(values, default=_plain, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _plain(value: object) -> object:
    match value:
        case BaseModel():
            # What is left at its default stays out, so that a new option changes no digest.
            stated = sorted((value.model_fields_set | {"kind", "version"}) - _INCIDENTAL)
            return {name: getattr(value, name, None) for name in stated}
        case Path():
            return value.name
        case set() | frozenset():
            return sorted(map(_digest, value))
        case _ if inspect.isfunction(value):
            return _code_digest(value, Path(inspect.getfile(value)).parent) + value.__qualname__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
