"""Reading the YAML and TOML files that people write."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pytest_reeval.common.errors import Code, ReevalError

MAX_BYTES = 2 * 1024 * 1024
MAX_VALUES = 200_000
MAX_CHARACTERS = 50_000_000
"""This limit and `MAX_VALUES` are counted with YAML's aliases expanded."""

MAX_DEPTH = 50

_NEEDS_QUOTES = "a value starts with ! or with a * that names no anchor. Put quotes around it."
_TAB_OR_NO_BREAK_SPACE = re.compile(r"^ *[\t\xa0]|[:-]\xa0", re.MULTILINE)

_BARE_VALUE_PATTERNS = {
    "int": r"-?(0|[1-9][0-9_]*)$",
    "float": r"(-?[0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+][0-9]+)?$",
    "timestamp": None,
    "value": None,
}
"""Which unquoted values are not text.

These are narrower than YAML 1.1's, which reads 01234 as 668, 22:22 as 1342 and 2026-01-31 as a
date.
"""


def resolvers(**patterns: str) -> dict[str | None, list[tuple[str, re.Pattern[str]]]]:
    """Return a loader's `yaml_implicit_resolvers`, using `patterns` for the tags that they name."""
    changed = {
        f"tag:yaml.org,2002:{tag}": text for tag, text in (_BARE_VALUE_PATTERNS | patterns).items()
    }
    return {
        first: [
            (tag, re.compile(pattern))
            for tag, usual in found
            if (pattern := changed.get(tag, usual))
        ]
        for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_text(path: Path, name: str) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _bad_config(
                name, f"is larger than {MAX_BYTES // 2**20} MB. Move content into files."
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _bad_config(name, "is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise _bad_config(name, f"cannot be read: {error.strerror}. Check the path.") from None


def read_config_data(path: Path, name: str) -> object:
    if path.suffix == ".toml":
        return read_toml(path, name).get("tool", {}).get("reeval")
    return read_yaml(path, name)


def read_toml(path: Path, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, name))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _bad_config(name, f"is not valid TOML: {error}") from None


def read_yaml(path: Path, name: str) -> object:
    text = read_text(path, name)
    with refusing_bad_yaml(name, text):
        check_yaml_limits(text, name, _Loader)
        return yaml.load(text, _Loader)


@contextmanager
def refusing_bad_yaml(name: str, text: str) -> Iterator[None]:
    """Turn an error of PyYAML in the block into one line for the user."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        # PyYAML's messages about tags and aliases quote the value, which may be a password.
        if re.search(r"\b(tag|alias)\b", problem):
            problem = _NEEDS_QUOTES
        elif found := _TAB_OR_NO_BREAK_SPACE.search(text):
            number = text.count("\n", 0, found.end()) + 1
            what = "a tab" if found[0].endswith("\t") else "a no-break space"
            problem += f". Line {number} has {what}, where YAML needs spaces."
        raise _bad_config(name, f"is not valid YAML{line}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise _bad_config(name, f"is not valid YAML: {str(error).splitlines()[0]}") from None


@dataclass
class _Size:
    """The size of one YAML node, with its aliases expanded."""

    values: int = 1
    depth: int = 0
    characters: int = 0

    start: tuple[int, int] = 0, 0
    """How many values and characters came before the node."""


class _Loader(yaml.SafeLoader):
    """A safe loader that also refuses a key that is set twice."""

    yaml_implicit_resolvers = resolvers()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'the key "{key.value}" is set twice. Keep one.'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def check_yaml_limits(text: str, name: str, loader: type[yaml.SafeLoader]) -> None:
    """Raise if the YAML has a tag, or is too large or too deep once its aliases are expanded.

    The sizes are counted from the parser's events, because a few aliases can stand for more values
    than fit in memory.
    """
    total = characters = 0
    anchored: dict[str | None, _Size] = {}
    parents: list[_Size] = []
    for event in yaml.parse(text, loader):
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            mark: Any = event.start_mark
            raise yaml.MarkedYAMLError(problem=_NEEDS_QUOTES, problem_mark=mark)
        if isinstance(event, yaml.CollectionEndEvent):
            size = parents.pop()
            size.values, size.characters = total - size.start[0], characters - size.start[1]
        elif isinstance(event, yaml.NodeEvent):
            is_alias = isinstance(event, yaml.AliasEvent)
            size = anchored.get(event.anchor, _Size()) if is_alias else _Size()
            if isinstance(event, yaml.ScalarEvent):
                size.characters = len(event.value)
                anchored[event.anchor] = size
            total += size.values
            characters += size.characters
            if isinstance(event, yaml.CollectionStartEvent):
                # A collection counts as too large until it ends, because an alias inside its own
                # anchor would expand for ever.
                parents.append(_Size(values=MAX_VALUES, depth=1, start=(total - 1, characters)))
                anchored[event.anchor] = parents[-1]
        else:
            continue
        if parents:
            parents[-1].depth = max(parents[-1].depth, size.depth + 1)
        if total > MAX_VALUES or len(parents) + size.depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _bad_config(name, f"has more than {limits} once its aliases are expanded.")
        if characters > MAX_CHARACTERS:
            problem = f"has more than {MAX_CHARACTERS:,} characters once its aliases are expanded"
            raise _bad_config(name, f"{problem}. Move long text into a file, or split this one.")


def _bad_config(name: str, problem: str) -> ReevalError:
    return ReevalError(Code.BAD_CONFIG, f"{name} {problem}")
