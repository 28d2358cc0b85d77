"""The files that an eval's code names. A part of a path that is unknown matches any name."""

from __future__ import annotations

import ast
import enum
import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_reeval.plan.fingerprints.callees import Use, use_of
from pytest_reeval.plan.fingerprints.expressions import (
    MAX_TEXT_LENGTH,
    UNKNOWN,
    Evaluator,
    items_of,
)
from pytest_reeval.plan.fingerprints.modules import dotted_name, is_library
from pytest_reeval.plan.fingerprints.pieces import Piece
from pytest_reeval.plan.fingerprints.scopes import Namespace, argument, called_name
from pytest_reeval.spec.files import Directory, File

MAX_ITEMS = 32
"""If a call that is not known to read gets more values than this, they are data and not paths."""

_WILDCARD = "\1"
_READERS = {"open", "read_text", "read_bytes"}
_WRITERS = {"write_text", "write_bytes", "touch", "unlink", "mkdir"}
_COPIERS = {"copy", "copy2", "copyfile", "copytree", "move", "rmtree"}
_RESOURCE_READERS = re.compile(r"(read|open)_(text|binary)|get_data|PackageLoader")
_OUTPUT_OF_A_COMMAND = re.compile(r"(>|\s-o\b|\s--out|\b(rm|mv|cp|tee|touch)\s).*")


class Access(enum.Enum):
    READ = enum.auto()
    """The code reads the file or the folder, or gives it to a library."""

    READ_IN_ATTEMPTS = enum.auto()
    WRITTEN = enum.auto()

    HIDDEN = enum.auto()
    """The code may give it to `c.seal`."""


FileUse = tuple[Access, Any]
"""How a path is used. For `HIDDEN` it has a `File` or a `Directory` in place of the path."""


class FileFinder:
    """Finds the files that the calls of one eval use."""

    def __init__(self, pieces: Mapping[Piece, bool], folder: Path) -> None:
        """`pieces` says whether each piece runs in an attempt, and `folder` is the eval's."""
        self._pieces = pieces
        self._folder = folder
        self._matches = functools.cache(self._match)

    def find(self, evaluator: Evaluator, call: ast.Call, scope: Namespace) -> Iterator[FileUse]:
        name, code, root = called_name(call), evaluator.code, evaluator.code.root
        is_running = self._pieces[scope.piece]

        def read(paths: Iterable[Path], *, in_attempts: bool) -> Iterator[FileUse]:
            for path in paths:
                if _is_an_input(path, is_running, root) and not self._folder.is_relative_to(path):
                    yield Access.READ, path
                    if in_attempts:
                        yield Access.READ_IN_ATTEMPTS, path

        if _RESOURCE_READERS.fullmatch(name):
            yield from read(self._resources(evaluator, call, scope), in_attempts=is_running)
        if name in _WRITERS or name in _COPIERS or name in _READERS:
            is_write, target = _access(name, call, scope)
            paths = self._paths(evaluator.values(target, scope), Path.cwd())
            if is_write:
                yield from ((Access.WRITTEN, path) for path in paths)
            else:
                yield from read(filter(os.path.isfile, paths), in_attempts=is_running)
        elif name in ("directory", "file") and "seal" in code.calls:
            yield from ((Access.HIDDEN, each) for each in self._declared(evaluator, call, scope))
        elif name == "seal":
            given = _flattened(evaluator, argument(call, 1, "files"), scope)
            paths = self._paths((each for each in given if isinstance(each, Path)), self._folder)
            yield from ((Access.HIDDEN, _declaration(path)) for path in paths)
        elif not code.defining(name, scope) and (use := use_of(name, call, scope)):
            paths = self._given(use, evaluator, call, scope)
            if use is Use.LOADS:
                # A loader that was made on import reads its folder whenever it is asked.
                yield from read(paths, in_attempts=is_running or name.endswith("Loader"))
            else:
                files = filter(os.path.isfile, paths)
                yield from read((f for f in files if f.is_relative_to(root)), in_attempts=False)

    def _given(
        self, use: Use, evaluator: Evaluator, call: ast.Call, scope: Namespace
    ) -> Iterator[Path]:
        """Yield the paths among the arguments of a call to a library."""
        nodes = (*call.args, *(each.value for each in call.keywords if each.arg != "stdout"))
        most = None if use is Use.LOADS else MAX_ITEMS
        values = [value for node in nodes for value in evaluator.values(node, scope, most)]
        lists = (each for each in values if isinstance(each, list | tuple))
        items = items_of(each for each in lists if len(each) <= MAX_ITEMS)
        values += evaluator.limited(items, scope)
        texts = [str(each) for each in values if isinstance(each, str | Path)]
        if use is Use.RUNS:
            command = _OUTPUT_OF_A_COMMAND.sub("", " ".join(texts))
            words = (word.strip("'\"") for word in command.split())
            texts = [*words, *(text for text in texts if text in command)]
        elif use is Use.UNKNOWN:
            # A relative path may be one in the sandbox.
            texts = list(filter(os.path.isabs, texts))
        for start in (Path.cwd(), scope.piece.module.path.parent) if texts else ():
            yield from self._paths(texts, start)

    def _resources(self, evaluator: Evaluator, call: ast.Call, scope: Namespace) -> Iterator[Path]:
        """Yield the paths that a package and a name in it stand for."""
        # Jinja's loader has a default for the name.
        names = evaluator.values(argument(call, 1, "package_path"), scope) or ["templates"]
        for package in evaluator.packages(argument(call, 0, "package_name"), scope):
            yield from self._paths(evaluator.limited(names, scope), package)

    def _declared(
        self, evaluator: Evaluator, call: ast.Call, scope: Namespace
    ) -> Iterator[File | Directory]:
        """Yield what a call of `directory` or `file` declares."""
        options = {}
        for name in ("glob", "default_ignores"):
            if len(found := evaluator.values(argument(call, None, name), scope)) == 1:
                options[name] = found[0]
        given = evaluator.values(argument(call, 0, "path"), scope)
        for path in self._paths(given, scope.piece.module.path.parent):
            yield _declaration(path, **options)

    def _paths(self, values: Iterable[Any], start: Path) -> Iterator[Path]:
        for value in values:
            text = str(value) if isinstance(value, str | Path) else ""
            if 0 < len(text) <= MAX_TEXT_LENGTH and text[0] != UNKNOWN:
                # The functions of os.path refuse the character that stands for an unknown part.
                text = os.path.expanduser(text.replace(UNKNOWN, _WILDCARD))
                text = os.path.normpath(os.path.join(start, text))
                yield from self._matches(text) if _WILDCARD in text else [Path(text)]

    def _match(self, pattern: str) -> list[Path]:
        """Return the paths that match, unless the pattern is too wide to say anything.

        That is so if it could match anything beside or above the eval, or starts anywhere on the
        disk, as the path of a URL does.
        """
        known, _, rest = pattern.partition(_WILDCARD)
        is_beside_the_eval = known.endswith("/") and self._folder.is_relative_to(known)
        if not known.strip("/") or (is_beside_the_eval and not rest.strip(_WILDCARD + "/")):
            return []
        found = glob.glob(glob.escape(pattern).replace(_WILDCARD, "*"))
        return [Path(each) for each in found if "__pycache__" not in each]


def _access(name: str, call: ast.Call, scope: Namespace) -> tuple[bool, ast.expr | None]:
    """Return whether a call writes to a file of the host, and the expression that names it."""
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
    """Return False for a log, and for what an attempt reads outside the project.

    Those are likely to be the output of some program.
    """
    if path.name.startswith(".env") or path.suffix == ".log" or not os.path.exists(path):
        return False
    if path.is_relative_to(root):
        return not is_library(path)
    return not is_in_attempt and os.path.isfile(path) and path.parts[1] not in ("proc", "sys")


def _flattened(evaluator: Evaluator, node: ast.expr | None, scope: Namespace) -> Iterator[Any]:
    """Yield the values of an expression, and the items that are nested up to three deep in them."""
    values = evaluator.values(node, scope)
    for _ in range(4):
        yield from values
        values = list(evaluator.limited(items_of(values), scope))


def _declaration(path: Path, glob: Any = (), default_ignores: Any = True) -> File | Directory:
    if not os.path.isdir(path):
        return File.model_construct(path=path)
    patterns = (glob,) if isinstance(glob, str) else tuple(map(str, items_of([glob])))
    return Directory.model_construct(path=path, glob=patterns, default_ignores=default_ignores)
