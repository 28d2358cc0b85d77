"""Reading the YAML and TOML files that people write."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from pytest_reeval.spec.errors import Code, ReevalError

MAX_BYTES = 2 * 1024 * 1024
MAX_VALUES = 200_000
"""Counted with aliases expanded."""

MAX_DEPTH = 50

_NEEDS_QUOTES = "a value starts with ! or with a * that names no anchor. Put quotes around it."


def read_text(path: Path, name: str) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _refusal(
                name, f"is larger than {MAX_BYTES // 2**20} MB. Move content into files."
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _refusal(name, "is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise _refusal(name, f"cannot be read: {error.strerror}. Check the path.") from None


def read_toml(path: Path, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, name))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _refusal(name, f"is not valid TOML: {error}") from None


def read_yaml(path: Path, name: str) -> object:
    text = read_text(path, name)
    try:
        _screen(text, name)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        # These would quote the value, which may be a password.
        if re.search(r"\b(tag|alias)\b", problem):
            problem = _NEEDS_QUOTES
        raise _refusal(name, f"is not valid YAML{line}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise _refusal(name, f"is not valid YAML: {str(error).splitlines()[0]}") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'the key "{key.value}" is set twice. Keep one.'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _screen(text: str, name: str) -> None:
    """Count from the events, since a few aliases can stand for more values than fit in memory."""
    total = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise yaml.MarkedYAMLError(problem=_NEEDS_QUOTES, problem_mark=event.start_mark)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            # An alias inside its own anchor has no end.
            sizes[event.anchor] = MAX_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _refusal(name, f"has more than {limits} once its aliases are expanded.")


def _refusal(name: str, problem: str) -> ReevalError:
    return ReevalError(Code.BAD_CONFIG, f"{name} {problem}")
