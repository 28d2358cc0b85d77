"""The files that an eval's code names. A part of a path that is unknown matches any name."""

from __future__ import annotations

import ast
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_reeval.plan.expressions import UNKNOWN, Calls, Evaluator, Scope, argument, items_of
from pytest_reeval.plan.modules import dotted_name
from pytest_reeval.spec.files import Directory, File

_READERS = re.compile(r"open|(read|load)(_\w+)?")
_WRITERS = {"write_text", "write_bytes", "touch", "unlink", "mkdir"}
_COPIERS = {"copy", "copy2", "copyfile", "copytree", "move", "rmtree"}


@dataclass(frozen=True)
class Named:
    read: frozenset[Path]
    """The files that the code reads."""

    read_in_attempts: frozenset[Path]
    written: frozenset[Path]

    hidden: frozenset[File | Directory]
    """What it may give to `c.seal`."""


def files_named(code: Calls, parameters: Mapping[str, object], folder: Path, root: Path) -> Named:
    """`folder` is the eval's, and `root` the project's."""
    evaluator = Evaluator(code, parameters)
    read: dict[Path, bool] = {}
    written: set[Path] = set()
    hidden: set[File | Directory] = set()
    for name, calls in code.by_name.items():
        for call, scope in calls:
            if name in _WRITERS or name in _COPIERS or _READERS.fullmatch(name):
                is_write, target = _access(name, call, scope)
                for path in _paths(evaluator.values(target, scope), Path.cwd(), folder):
                    if is_write:
                        written.add(path)
                    elif _is_an_input(path, code.pieces[scope.piece], root):
                        read[path] = read.get(path, False) or code.pieces[scope.piece]
            elif name in ("directory", "file") and "seal" in code.by_name:
                hidden.update(_declared(evaluator, call, scope, folder))
            elif name == "seal":
                given = _flattened(evaluator.values(argument(call, 1, "files"), scope))
                paths = _paths((each for each in given if isinstance(each, Path)), folder, folder)
                hidden.update(map(_declaration, paths))
    kept = read.keys() - written
    in_attempts = frozenset(path for path in kept if read[path])
    return Named(frozenset(kept), in_attempts, frozenset(written), frozenset(hidden))


def _declared(
    evaluator: Evaluator, call: ast.Call, scope: Scope, folder: Path
) -> Iterator[File | Directory]:
    """What a call of `directory` or `file` declares."""
    options = {}
    for name in ("glob", "default_ignores"):
        if len(found := evaluator.values(argument(call, None, name), scope)) == 1:
            options[name] = found[0]
    given = evaluator.values(argument(call, 0, "path"), scope)
    for path in _paths(given, scope.piece.module.path.parent, folder):
        yield _declaration(path, **options)


def _access(name: str, call: ast.Call, scope: Scope) -> tuple[bool, ast.expr | None]:
    """Whether a call writes to a file of the host, and the expression that names the file."""
    receiver, first = getattr(call.func, "value", None), argument(call, 0, "path")
    owner = dotted_name(receiver) if receiver else []
    if name in _COPIERS:
        return True, call.args[-1] if call.args else None
    if name == "open":
        is_method = receiver and owner not in (["io"], ["gzip"], ["codecs"])
        mode = getattr(argument(call, 0 if is_method else 1, "mode"), "value", "r")
        return bool(set(str(mode)) & set("wax+")), receiver if is_method else first
    if name in _WRITERS or name in ("read_text", "read_bytes"):
        return name in _WRITERS, receiver or first
    # `pandas.read_csv` reads on the host, but a variable may stand for a sandbox.
    return False, None if scope.variables.intersection(owner[:1]) else first


def _is_an_input(path: Path, is_in_attempt: bool, root: Path) -> bool:
    """A log, or what an attempt reads outside the project, is likely a program's output."""
    if path.name.startswith(".env") or path.suffix == ".log" or not os.path.isfile(path):
        return False
    return path.is_relative_to(root) or not (is_in_attempt or path.parts[1] in ("proc", "sys"))


def _flattened(values: Iterable[Any], depth: int = 3) -> list[Any]:
    values = list(values)
    return values + _flattened(items_of(values), depth - 1) if depth else values


def _paths(values: Iterable[Any], start: Path, folder: Path) -> Iterator[Path]:
    """A pattern that could match anything beside the eval, or above it, says nothing."""
    for value in values:
        if not isinstance(value, str | Path) or not (text := str(value)) or text[0] == UNKNOWN:
            continue
        text = os.path.expanduser(text.replace(UNKNOWN, "\1"))
        text = os.path.normpath(os.path.join(start, text))
        known, wildcard, rest = text.partition("\1")
        if not wildcard:
            yield Path(text)
        elif rest.strip("\1/") or not (known.endswith("/") and folder.is_relative_to(known)):
            found = glob.glob(glob.escape(text).replace("\1", "*"))
            yield from (Path(each) for each in found if "__pycache__" not in each)


def _declaration(path: Path, glob: Any = (), default_ignores: Any = True) -> File | Directory:
    if not os.path.isdir(path):
        return File.model_construct(path=path)
    patterns = (glob,) if isinstance(glob, str) else tuple(map(str, items_of([glob])))
    return Directory.model_construct(path=path, glob=patterns, default_ignores=default_ignores)
