"""A case's `assertions`: on the reply, or on a file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from pytest_reeval.common.errors import suggest
from pytest_reeval.common.text import one_line
from pytest_reeval.spec.declared import Declared, Invalid, Unknown, must
from pytest_reeval.spec.schemas import JsonSchema, validator_of
from pytest_reeval.spec.validators import NOT_EMPTY, InnerPath, at
from pytest_reeval.spec.values import ONE_OR_MORE

_NEEDS = {
    "contains": "value",
    "not_contains": "value",
    "equals": "value",
    "regex": "value",
    "file-produced": None,
    "json-schema": "json_schema",
}


def _one_level_at_a_time(pattern: str) -> str:
    if "**" in pattern:
        raise Invalid("cannot have **", "A * stays in one folder, so write one for each level.")
    if re.search(r"\[[^\]]*(/|$)", pattern):
        raise Invalid("has a [ that is never closed")
    return pattern


FileGlob = Annotated[
    tuple[Annotated[InnerPath, AfterValidator(_one_level_at_a_time)], ...], ONE_OR_MORE, NOT_EMPTY
]
"""Alternatives, which together must match exactly one file."""


def is_globbed(path: str, glob: FileGlob) -> bool:
    return any(path.count("/") == each.count("/") and fnmatchcase(path, each) for each in glob)


def _kind(kind: str) -> str:
    if kind not in _NEEDS:
        raise Unknown("assertion kind", kind, suggest(kind, _NEEDS))
    return kind


class Assertion(Declared):
    kind: Annotated[str, AfterValidator(_kind)]
    value: Annotated[Annotated[str, Field(strict=True)] | None, must("be text, in quotes")] = None
    file: InnerPath | None = None
    file_glob: FileGlob | None = None
    json_schema: JsonSchema | None = None

    hints: ClassVar[Mapping[str, str]] = {
        "type": 'Did you mean "kind"?',
        "schema": 'Did you mean "json_schema"?',
        "path": 'Did you mean "file"?',
        **dict.fromkeys(("pattern", "text"), 'Did you mean "value"?'),
    }

    @property
    def target(self) -> str | None:
        return self.file or " or ".join(self.file_glob or ()) or None

    @property
    def label(self) -> str:
        value = "" if self.value is None else f" {json.dumps(self.value, ensure_ascii=False)}"
        return f"{self.target or 'the reply'}: {self.kind}{value}"

    @property
    def pattern(self) -> str | re.Pattern[str] | None:
        """What to look for in a file that is too large to read."""
        if self.kind == "equals":
            return re.compile(rf"\A\s*{re.escape((self.value or '').strip())}\s*\Z")
        return re.compile(self.value or "") if self.kind == "regex" else self.value

    def flaw_in(self, text: str) -> str | None:
        value = self.value or ""
        match self.kind:
            case "contains" if value not in text:
                return "lacks it"
            case "not_contains" if value in text:
                return "has it"
            case "equals" if text.strip() != value.strip():
                return "differs"
            case "regex" if not re.search(value, text):
                return "has no match"
            case "json-schema":
                return _misfit(self.json_schema or {}, text)
        return None

    @model_validator(mode="after")
    def _has_what_its_kind_takes(self) -> Self:
        for field in ("value", "json_schema"):
            with at(field, value := getattr(self, field)):
                if value is None and field == _NEEDS[self.kind]:
                    raise Invalid(f"is missing, and {self.kind} needs it", show_value=False)
                if value is not None and field != _NEEDS[self.kind]:
                    raise Invalid(f"is not read by {self.kind}", "Drop it.", show_value=False)
        with at("value", self.value):
            if self.value == "" and self.kind != "equals":
                raise Invalid("is empty, and so is found in any text", show_value=False)
            if self.kind == "regex":
                _compile(self.value or "")
        with at("file", self.file):
            if self.file and self.file_glob:
                raise Invalid("is set, and so is file_glob", "Keep one.", show_value=False)
            if self.kind == "file-produced" and not self.target:
                raise Invalid("is missing, and file-produced needs it", show_value=False)
        return self


def _compile(pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise Invalid(f"is no regular expression: {error}") from None


def _misfit(schema: JsonSchema, text: str) -> str | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"is not JSON ({error})"
    found = next(validator_of(schema).iter_errors(value), None)
    return f"is wrong at {found.json_path} ({one_line(found.message)})" if found else None
