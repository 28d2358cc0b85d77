"""What a call to a library does with the paths that it is given, as far as its name shows."""

from __future__ import annotations

import ast
import enum
import re

from pytest_reeval.plan.fingerprints.scopes import Namespace


class Use(enum.Enum):
    LOADS = enum.auto()
    """The call reads a file, or all of a folder."""

    RUNS = enum.auto()
    """The call starts a program on the host."""

    UNKNOWN = enum.auto()
    """The call may read a file, but it may just as well write it."""


_LOADS = re.compile(
    r"(?i)(.*_)?(read|load|parse)(_\w+)?|\w*(loader|reader)|\w*(from_file|from_path|template)\w*"
    r"|run_path|walk|getlines?"
)
_RUNS = re.compile(
    r"run|call|check_(output|call)|[Pp]open|system|get(status)?output|create_subprocess_\w+"
)
_READS_NOTHING = re.compile(
    r"(?i).*(write|save|dump|export|append|connect|handler|config$|exist|make|mk|remove).*"
    r"|(to|is)_?\w+|get[acm]time|getsize|l?stat|print|debug|info|warn(ing)?|error|chmod|rename"
    r"|replace|insert|str|repr|fspath|\w*path|join|\w+name|split\w*|relative_to|format|len"
)


def use_of(name: str, call: ast.Call, scope: Namespace) -> Use | None:
    if not _runs_on_host(call, scope):
        return None
    if _RUNS.fullmatch(name):
        return Use.RUNS
    if _LOADS.fullmatch(name):
        return Use.LOADS
    return None if _READS_NOTHING.fullmatch(name) else Use.UNKNOWN


def _runs_on_host(call: ast.Call, scope: Namespace | None) -> bool:
    """Return False for a method of an argument or of an awaited value, such as `c` or a turn."""
    owner: ast.AST = call.func
    while isinstance(owner, ast.Attribute | ast.Subscript | ast.Call):
        owner = owner.func if isinstance(owner, ast.Call) else owner.value
    if not isinstance(owner, ast.Name):
        return False
    while scope and owner.id not in scope.variables:
        scope = scope.outer
    sources = (source for source, _ in scope.sources.get(owner.id, ())) if scope else ()
    return not scope or any(isinstance(source, ast.Call) for source in sources)
