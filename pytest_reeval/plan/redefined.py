"""Finding evals that a later one of the same name replaces, as after a copy and paste."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path


def redefined(path: Path) -> Iterator[tuple[str, int, int]]:
    """Yield each replaced eval's name as in a node id, its line, and the later one's line."""
    source = path.read_bytes()
    names = re.findall(rb"async def ([^\s(]+)", source)
    # Parsing is slow, and few files need it.
    if path.suffix == ".py" and len(set(names)) < len(names):
        yield from _in_scope(ast.parse(source), "")


def _in_scope(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, int, int]]:
    lines: dict[str, int] = {}
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _in_scope(node, f"{prefix}{node.name}::")
        elif isinstance(node, ast.AsyncFunctionDef):
            if node.name in lines:
                yield prefix + node.name, lines[node.name], node.lineno
            lines[node.name] = node.lineno
