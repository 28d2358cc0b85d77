"""Searching an eval's code for the modules, environment variables and files that it names."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, Generic, TypeVar

from pytest_reeval.plan.fingerprints.expressions import UNKNOWN, Evaluator
from pytest_reeval.plan.fingerprints.paths import FileFinder, FileUse
from pytest_reeval.plan.fingerprints.pieces import Piece
from pytest_reeval.plan.fingerprints.scopes import CodeIndex, Namespace, argument

T = TypeVar("T")

_MACHINE_VARIABLES = re.compile(
    r"(PYTEST|GITHUB|RUNNER|CI|BUILDKITE|CIRCLE|XDG|DOCKER|SSH|REEVAL|LC)(_.*)?|HOME|USER|LOGNAME"
    r"|SHELL|TERM|LANG|HOSTNAME|VIRTUAL_ENV|TE?MP(DIR)?|(OLD)?PWD|(PYTHON)?PATH|.*(URL|PORT|PROXY)"
)


class CodeSearch(Generic[T]):
    """Looks at each place in the code once, and again for each case only if a parameter matters."""

    def __init__(
        self,
        evaluator: Evaluator,
        places: Iterable[tuple[ast.expr, Namespace]],
        find: Callable[[Evaluator, Any, Namespace], Iterable[T]],
    ) -> None:
        self._evaluator, self._find = evaluator, find
        self._in_all_cases: set[T] = set()
        self._places_by_case = []
        for place in places:
            evaluator.has_read_parameter = False
            found = list(find(evaluator, *place))
            if evaluator.has_read_parameter:
                self._places_by_case.append(place)
            else:
                self._in_all_cases.update(found)

    def __call__(self, parameters: Mapping[str, object]) -> set[T]:
        found, evaluator = set(self._in_all_cases), self._evaluator.for_case(parameters)
        for place in self._places_by_case:
            found.update(self._find(evaluator, *place))
        return found


class EvalSearches:
    """The searches of one eval's code, which all its cases share."""

    def __init__(
        self, code: CodeIndex, pieces: Mapping[Piece, bool], parameters: Iterable[str], folder: Path
    ) -> None:
        """`pieces` says whether each piece runs in an attempt, and `folder` is the eval's."""
        self.code, self._pieces, self._folder = code, pieces, folder
        self._no_values: dict[str, list[object]] = {name: [] for name in parameters}

    @cached_property
    def modules(self) -> CodeSearch[str]:
        """Finds the modules that `import_module` is asked for."""
        calls = self.code.calls
        places = (*calls.get("import_module", ()), *calls.get("__import__", ()))
        return CodeSearch(Evaluator(self.code, self._no_values), places, _modules)

    @cached_property
    def variables(self) -> CodeSearch[str]:
        """Finds the variables that an attempt reads, except those that describe the machine."""
        running = (each for each in self.code.pieces if self._pieces[each.top.piece])
        places = (place for piece in running for place in piece.variable_reads)
        return CodeSearch(Evaluator(self.code, self._no_values), places, _variables)

    @cached_property
    def files(self) -> CodeSearch[FileUse]:
        finder = FileFinder(self._pieces, self._folder)
        return CodeSearch(Evaluator(self.code, self._no_values), self.code.all_calls(), finder.find)


def _modules(evaluator: Evaluator, call: ast.Call, scope: Namespace) -> Iterator[str]:
    packages = _texts(evaluator, argument(call, 1, "package"), scope)
    for name in _texts(evaluator, argument(call, 0, "name"), scope):
        with suppress(ImportError):
            dotted = resolve_name(name, packages[0] if packages else "")
            parent, _, last = dotted.rpartition(".")
            if UNKNOWN not in last:
                yield dotted
            elif folder := evaluator.code.modules.folder(parent):
                files = folder.glob(re.sub(f"{UNKNOWN}+", "*", last) + ".py")
                yield from (f"{parent}.{file.stem}" for file in files)


def _variables(evaluator: Evaluator, node: ast.expr, scope: Namespace) -> Iterator[str]:
    names = _texts(evaluator, node, scope)
    return (name for name in names if not _MACHINE_VARIABLES.fullmatch(name))


def _texts(evaluator: Evaluator, node: ast.expr | None, scope: Namespace) -> list[str]:
    return [value for value in evaluator.values(node, scope) if isinstance(value, str)]
