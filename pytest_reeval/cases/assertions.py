"""A case's `assertions`, each of which checks the agent's reply or a file."""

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

_FIELD_OF_KIND = {
    "contains": "value",
    "not_contains": "value",
    "equals": "value",
    "regex": "value",
    "file-produced": None,
    "json-schema": "json_schema",
}


def _check_glob(pattern: str) -> str:
    if "**" in pattern:
        raise Invalid("cannot have **", "A * stays in one folder, so write one for each level.")
    if re.search(r"\[[^\]]*(/|$)", pattern):
        raise Invalid("has a [ that is never closed")
    return pattern


FileGlob = Annotated[
    tuple[Annotated[InnerPath, AfterValidator(_check_glob)], ...], ONE_OR_MORE, NOT_EMPTY
]
"""Alternative patterns, which together must match exactly one file."""


def matches_glob(path: str, glob: FileGlob) -> bool:
    """Return whether a path matches one of the patterns. A `*` does not match a slash."""
    return any(path.count("/") == each.count("/") and fnmatchcase(path, each) for each in glob)


def _known_kind(kind: str) -> str:
    if kind not in _FIELD_OF_KIND:
        raise Unknown("assertion kind", kind, suggest(kind, _FIELD_OF_KIND))
    return kind


class Assertion(Declared):
    kind: Annotated[str, AfterValidator(_known_kind)]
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
        """The file or the patterns that this checks, or None if it checks the reply."""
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

    def problem_in(self, text: str) -> str | None:
        """Return what is wrong with the text, or None if the assertion holds."""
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
                return _schema_problem(self.json_schema or {}, text)
        return None

    @model_validator(mode="after")
    def _check_fields_of_kind(self) -> Self:
        for field in ("value", "json_schema"):
            with at(field, value := getattr(self, field)):
                if value is None and field == _FIELD_OF_KIND[self.kind]:
                    raise Invalid(f"is missing, and {self.kind} needs it", show_value=False)
                if value is not None and field != _FIELD_OF_KIND[self.kind]:
                    raise Invalid(f"is not read by {self.kind}", "Drop it.", show_value=False)
        with at("value", self.value):
            if self.value == "" and self.kind != "equals":
                raise Invalid("is empty, and so is found in any text", show_value=False)
            if self.kind == "regex":
                _check_regex(self.value or "")
        with at("file", self.file):
            if self.file and self.file_glob:
                raise Invalid("is set, and so is file_glob", "Keep one.", show_value=False)
            if self.kind == "file-produced" and not self.target:
                raise Invalid("is missing, and file-produced needs it", show_value=False)
        return self


def _check_regex(pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise Invalid(f"is no regular expression: {error}") from None


def _schema_problem(schema: JsonSchema, text: str) -> str | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"is not JSON ({error})"
    found = next(validator_of(schema).iter_errors(value), None)
    return f"is wrong at {found.json_path} ({one_line(found.message)})" if found else None
