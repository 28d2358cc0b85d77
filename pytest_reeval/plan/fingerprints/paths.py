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

from pytest_reeval.plan.fingerprints.callees import Use, use_of
from pytest_reeval.plan.fingerprints.expressions import (
    UNKNOWN,
    CallsInCode,
    Evaluator,
    Namespace,
    argument,
    items_of,
)
from pytest_reeval.plan.fingerprints.modules import dotted_name, is_library
from pytest_reeval.spec.files import Directory, File

MAX_ITEMS = 32
"""More values than this, given to a call that is not known to read, are data and not paths."""

_READERS = {"open", "read_text", "read_bytes"}
_WRITERS = {"write_text", "write_bytes", "touch", "unlink", "mkdir"}
_COPIERS = {"copy", "copy2", "copyfile", "copytree", "move", "rmtree"}
_RESOURCE_READERS = re.compile(r"(read|open)_(text|binary)|get_data|PackageLoader")
_OUTPUT_OF_A_COMMAND = re.compile(r"(>|\s-o\b|\s--out|\b(rm|mv|cp|tee|touch)\s).*")


@dataclass(frozen=True)
class Named:
    read: frozenset[Path]
    """The files that the code reads, or gives to a library, and folders that are read whole."""

    read_in_attempts: frozenset[Path]
    written: frozenset[Path]

    hidden: frozenset[File | Directory]
    """What it may give to `c.seal`."""


def files_named(
    code: CallsInCode, parameters: Mapping[str, object], folder: Path, root: Path
) -> Named:
    """`folder` is the eval's, and `root` the project's."""
    evaluator = Evaluator(code, parameters, root)
    plan = Evaluator(code, parameters, root, MAX_ITEMS)
    read: dict[Path, bool] = {}
    written: set[Path] = set()
    hidden: set[File | Directory] = set()

    def note(paths: Iterable[Path], is_running: bool, *, is_checked: bool) -> None:
        for path in paths:
            if _is_an_input(path, is_running, root) and not folder.is_relative_to(path):
                read[path] = read.get(path, False) or is_checked

    for name, calls in code.by_name.items():
        for call, scope in calls:
            is_running = code.pieces[scope.piece]
            if _RESOURCE_READERS.fullmatch(name):
                note(_resources(evaluator, call, scope), is_running, is_checked=is_running)
            if name in _WRITERS or name in _COPIERS or name in _READERS:
                is_write, target = _access(name, call, scope)
                paths = _paths(evaluator.values(target, scope), Path.cwd(), folder)
                if is_write:
                    written.update(paths)
                else:
                    note(filter(os.path.isfile, paths), is_running, is_checked=is_running)
            elif name in ("directory", "file") and "seal" in code.by_name:
                hidden.update(_declared(evaluator, call, scope, folder))
            elif name == "seal":
                given = _flattened(evaluator.values(argument(call, 1, "files"), scope))
                paths = _paths((each for each in given if isinstance(each, Path)), folder, folder)
                hidden.update(map(_declaration, paths))
            elif name not in code.functions and (use := use_of(name, call, scope)):
                # A loader that was made on import reads its folder when it is asked.
                is_checked = use is Use.LOADS and (is_running or name.endswith("Loader"))
                paths = _given(use, evaluator if use is Use.LOADS else plan, call, scope, folder)
                own = (each for each in paths if use is Use.LOADS or each.is_relative_to(root))
                note(own, is_running, is_checked=is_checked)
    kept = read.keys() - {above for path in written for above in (path, *path.parents)}
    in_attempts = frozenset(path for path in kept if read[path])
    return Named(frozenset(kept), in_attempts, frozenset(written), frozenset(hidden))


def _given(
    use: Use, evaluator: Evaluator, call: ast.Call, scope: Namespace, folder: Path
) -> Iterator[Path]:
    """The paths among the arguments of a library's call."""
    nodes = (*call.args, *(each.value for each in call.keywords if each.arg != "stdout"))
    values = [value for node in nodes for value in evaluator.values(node, scope)]
    lists = (each for each in values if isinstance(each, list | tuple))
    given = [*values, *items_of(each for each in lists if len(each) <= MAX_ITEMS)]
    texts = [str(each) for each in given if isinstance(each, str | Path)]
    if use is Use.RUNS:
        command = _OUTPUT_OF_A_COMMAND.sub("", " ".join(texts))
        words = (word.strip("'\"") for word in command.split())
        texts = [*words, *(text for text in texts if text in command)]
    elif use is Use.UNKNOWN:
        # Any other text may be a path in the sandbox.
        texts = list(filter(os.path.isabs, texts))
    for start in (Path.cwd(), scope.piece.module.path.parent):
        paths = _paths(texts, start, folder)
        yield from paths if use is Use.LOADS else filter(os.path.isfile, paths)


def _resources(evaluator: Evaluator, call: ast.Call, scope: Namespace) -> Iterator[Path]:
    """What a package and a name in it stand for. Jinja's loader has a default for the name."""
    names = evaluator.values(argument(call, 1, "package_path"), scope) or ["templates"]
    for folder in evaluator.packages(argument(call, 0, "package_name"), scope):
        yield from _paths(names, folder, folder)


def _declared(
    evaluator: Evaluator, call: ast.Call, scope: Namespace, folder: Path
) -> Iterator[File | Directory]:
    """What a call of `directory` or `file` declares."""
    options = {}
    for name in ("glob", "default_ignores"):
        if len(found := evaluator.values(argument(call, None, name), scope)) == 1:
            options[name] = found[0]
    given = evaluator.values(argument(call, 0, "path"), scope)
    for path in _paths(given, scope.piece.module.path.parent, folder):
        yield _declaration(path, **options)


def _access(name: str, call: ast.Call, scope: Namespace) -> tuple[bool, ast.expr | None]:
    """Whether a call writes to a file of the host, and the expression that names the file."""
    receiver, first = getattr(call.func, "value", None), argument(call, 0, "path")
    owner = dotted_name(receiver) if receiver else []
    if name in _COPIERS:
        return True, call.args[-1] if call.args else None
    if name == "open":
        is_method = receiver and owner not in (["io"], ["gzip"], ["codecs"])
        mode = getattr(argument(call, 0 if is_method else 1, "mode"), "value", "r")
        return bool(set(str(mode)) & set("wax+")), receiver if is_method else first
    return name in _WRITERS, receiver or first


def _is_an_input(path: Path, is_in_attempt: bool, root: Path) -> bool:
    """A log, or what an attempt reads outside the project, is likely a program's output."""
    if path.name.startswith(".env") or path.suffix == ".log" or not os.path.exists(path):
        return False
    if path.is_relative_to(root):
        return not is_library(path)
    return not is_in_attempt and os.path.isfile(path) and path.parts[1] not in ("proc", "sys")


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
