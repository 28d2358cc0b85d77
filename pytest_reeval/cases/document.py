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

from pytest_reeval.common.datafile import read_text, refusing_bad_yaml, resolvers, screen
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line
from pytest_reeval.spec.declared import Origin, Unknown, field_path, validating

PLACEHOLDER = "TODO(reeval)"

Steps = Sequence[str | int]

_UNFILLED = re.compile(r"TODO\((reeval|skill-lens)\)")
_ENTRIES: dict[object, str] = {"cases": "case", "tools": "tool"}


# libyaml reads ten times as fast, and is in every wheel of PyYAML.
class _CaseLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """As in JSON, which these values are compared with, `no` and `on` are text."""

    yaml_implicit_resolvers = resolvers(bool="(true|True|TRUE|false|False|FALSE)$")


class Document:
    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self._text = read_text(path, name)
        with refusing_bad_yaml(name, self._text):
            screen(self._text, name, _CaseLoader)
            self._check(self._root, ())
            self.data: object = self._root and _CaseLoader("").construct_document(self._root)

    @cached_property
    def _root(self) -> yaml.Node | None:
        root: yaml.Node | None = yaml.compose(self._text, _CaseLoader)
        return root

    def shrink(self) -> None:
        """Keep only the text until a line is asked for. Its nodes would slow every collection of
        garbage, and pytest makes several as it exits."""
        del self._root, self.data

    def line(self, steps: Steps) -> int:
        """Of the value or, if it is not written, of the nearest one around it."""
        return self._find(steps)[0]

    def place(self, steps: Steps) -> str:
        return f"{self.name}:{self.line(steps)}"

    def subject(self, steps: Steps) -> str:
        """Such as: budget.max_tokens in case "late" at a.eval.yaml:12."""
        entry, field = self._split(steps)
        where = f"{entry}{self.place(steps)}"
        return f"{field_path(field)} in {where}" if field else where

    def mistake(self, steps: Steps, problem: str, code: Code = Code.BAD_EVAL) -> ReevalError:
        return ReevalError(code, f"{self.subject(steps)} {problem}")

    def has_anchor(self, key: str) -> bool:
        _, node = self._find([key])
        return bool(
            node and re.search(r"&\w", self._text[node.start_mark.index : node.end_mark.index])
        )

    @contextmanager
    def validating(self, *steps: str | int) -> Iterator[None]:
        """Validate the whole file or, given `steps`, one of its cases or tools."""
        with validating(Origin(self.name, self.path.parent, is_config_file=True)):
            try:
                yield
            except ValidationError as error:
                first = error.errors()[0]
                cause = first.get("ctx", {}).get("error")
                key = [str(cause.name)] if isinstance(cause, Unknown) else []
                where = self._split(steps)[0] + self.place([*steps, *first["loc"], *key])
                with validating(Origin(where, self.path.parent, is_config_file=True)):
                    raise

    def _split(self, steps: Steps) -> tuple[str, Steps]:
        """The case or tool that a value is in, and the field that it is there."""
        match steps:
            case [kind, int(index), *field] if kind in _ENTRIES:
                node = self._find([kind, index, "name"])[1]
                is_named = isinstance(node, yaml.ScalarNode)
                name = f'"{one_line(node.value, 80)}"' if node and is_named else index + 1
                return f"{_ENTRIES[kind]} {name} at ", field
        return "", steps

    def _find(self, steps: Steps) -> tuple[int, yaml.Node | None]:
        line, node = 0, self._root
        for step in steps:
            start = None
            if isinstance(node, yaml.MappingNode):
                pairs = ((k, v) for k, v in reversed(node.value) if _is_key(k, str(step)))
                start, node = next(pairs, (None, None))
            elif isinstance(node, yaml.SequenceNode) and step in range(len(node.value)):
                start = node = node.value[step]
            if start is None:
                return line + 1, None
            line = start.start_mark.line
        return line + 1, node

    def _check(self, node: yaml.Node | None, steps: tuple[str | int, ...]) -> None:
        if isinstance(node, yaml.ScalarNode):
            if found := _UNFILLED.search(node.value):
                raise self.mistake(steps, f"still has the placeholder {found[0]}. Fill it in.")
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._check(item, (*steps, index))
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                inner = (*steps, name := str(key.value))
                if name in seen:
                    raise self.mistake(inner, "is set twice. Keep one.")
                seen.add(name)
                self._check(key, inner)
                self._check(value, inner)


def _is_key(key: yaml.Node, name: str) -> bool:
    return key.value == name or (
        isinstance(key.value, str) and to_snake(key.value) == name.rstrip("_")
    )
