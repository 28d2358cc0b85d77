"""A YAML file that knows on which line each of its values is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import yaml
from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from pytest_reeval.common.datafile import check_yaml_limits, read_text, refusing_bad_yaml, resolvers
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line
from pytest_reeval.spec.declared import Origin, Unknown, field_path, validating

PLACEHOLDER = "TODO(reeval)"

FieldPath = Sequence[str | int]
"""The keys and indexes that lead to a value."""

_UNFILLED = re.compile(r"TODO\((reeval|skill-lens)\)")
_ENTRIES: dict[object, str] = {"cases": "case", "tools": "tool"}


# libyaml halves the time that it takes to collect 1,000 cases. A source build may lack it.
class _CaseLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads `no` and `on` as text, as JSON does, since these values are compared with JSON."""

    yaml_implicit_resolvers = resolvers(bool="(true|True|TRUE|false|False|FALSE)$")


class Document:
    """A file's data, and the means to name the place of each value in an error."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self._text = read_text(path, name)
        with refusing_bad_yaml(name, self._text):
            check_yaml_limits(self._text, name, _CaseLoader)
            self._check(self._root, ())
            self.data: object = self._root and _CaseLoader("").construct_document(self._root)

    @cached_property
    def _root(self) -> yaml.Node | None:
        root: yaml.Node | None = yaml.compose(self._text, _CaseLoader)
        return root

    def shrink(self) -> None:
        """Drop all but the text, which is parsed again if a line is asked for.

        The nodes slow each garbage collection, and pytest makes several as it exits. For 1,000
        cases that took most of a second.
        """
        del self._root, self.data

    def line(self, keys: FieldPath) -> int:
        """Return the line of a value or, if it is not written, of the nearest value around it."""
        return self._find(keys)[0]

    def place(self, keys: FieldPath) -> str:
        return f"{self.name}:{self.line(keys)}"

    def subject(self, keys: FieldPath) -> str:
        """Return a field's name for a message: `budget.max_tokens in case "late" at a.yaml:12`."""
        entry, field = self._split(keys)
        where = f"{entry}{self.place(keys)}"
        return f"{field_path(field)} in {where}" if field else where

    def mistake(self, keys: FieldPath, problem: str, code: Code = Code.BAD_EVAL) -> ReevalError:
        return ReevalError(code, f"{self.subject(keys)} {problem}")

    def has_anchor(self, key: str) -> bool:
        """Return whether the value of a top-level key defines a YAML anchor."""
        _, node = self._find([key])
        return bool(
            node and re.search(r"&\w", self._text[node.start_mark.index : node.end_mark.index])
        )

    @contextmanager
    def validating(self, *keys: str | int) -> Iterator[None]:
        """Name the line in a validation error, of the file or of the case or tool at `keys`."""
        with validating(Origin(self.name, self.path.parent, is_config_file=True)):
            try:
                yield
            except ValidationError as error:
                first = error.errors()[0]
                cause = first.get("ctx", {}).get("error")
                unknown = [str(cause.name)] if isinstance(cause, Unknown) else []
                where = self._split(keys)[0] + self.place([*keys, *first["loc"], *unknown])
                with validating(Origin(where, self.path.parent, is_config_file=True)):
                    raise

    def _split(self, keys: FieldPath) -> tuple[str, FieldPath]:
        """Return words for the case or tool that a value is in, and the value's path within it."""
        match keys:
            case [kind, int(index), *field] if kind in _ENTRIES:
                node = self._find([kind, index, "name"])[1]
                is_named = isinstance(node, yaml.ScalarNode)
                name = f'"{one_line(node.value, 80)}"' if node and is_named else index + 1
                return f"{_ENTRIES[kind]} {name} at ", field
        return "", keys

    def _find(self, keys: FieldPath) -> tuple[int, yaml.Node | None]:
        """Return a value's line and node. If it is missing, return the nearest line and None."""
        line, node = 0, self._root
        for key in keys:
            start = None
            if isinstance(node, yaml.MappingNode):
                pairs = ((k, v) for k, v in reversed(node.value) if _is_key(k, str(key)))
                start, node = next(pairs, (None, None))
            elif isinstance(node, yaml.SequenceNode) and key in range(len(node.value)):
                start = node = node.value[key]
            if start is None:
                return line + 1, None
            line = start.start_mark.line
        return line + 1, node

    def _check(self, node: yaml.Node | None, keys: tuple[str | int, ...]) -> None:
        """Raise if a node or one below it has a placeholder, or sets a key twice."""
        if isinstance(node, yaml.ScalarNode):
            if found := _UNFILLED.search(node.value):
                raise self.mistake(keys, f"still has the placeholder {found[0]}. Fill it in.")
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._check(item, (*keys, index))
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                inner = (*keys, name := str(key.value))
                if name in seen:
                    raise self.mistake(inner, "is set twice. Keep one.")
                seen.add(name)
                self._check(key, inner)
                self._check(value, inner)


def _is_key(key: yaml.Node, name: str) -> bool:
    return key.value == name or (
        isinstance(key.value, str) and to_snake(key.value) == name.rstrip("_")
    )
