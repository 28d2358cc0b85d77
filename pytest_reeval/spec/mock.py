"""An MCP server whose tools give canned answers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pytest_reeval.common.errors import suggest
from pytest_reeval.common.subset import is_subset
from pytest_reeval.spec.declared import Declared, Invalid, must
from pytest_reeval.spec.schemas import JsonObject, JsonSchema
from pytest_reeval.spec.secrets import Secret
from pytest_reeval.spec.validators import NOT_EMPTY, at, validated_by
from pytest_reeval.spec.values import ONE_OR_MORE

MAX_ENTRIES = 1000
"""The limit for one lookup, in which each entry is compared with all those before it."""

ToolName = Annotated[
    str,
    Field(strict=True, pattern=r"^[A-Za-z0-9_-]{1,64}$"),
    must("be up to 64 letters, digits, _ or -, which is what models take"),
]


def _answer(value: object) -> str:
    if isinstance(value, Mapping | list):
        try:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError):
            raise Invalid("must hold only JSON values", show_value=False) from None
    if not isinstance(value, str):
        raise Invalid("must be text or a mapping", "Put quotes around it.")
    return value


class Entry(Declared):
    """The answer to each call whose arguments include `when`, or to any call if there is none."""

    when: JsonObject | None = None
    value: Annotated[str, BeforeValidator(_answer)]


def _returns(given: object) -> tuple[str, ...] | tuple[Entry, ...]:
    if isinstance(given, Mapping) and "when" in given:
        raise Invalid("is one entry of a lookup", "Put it in a list.", show_value=False)
    if not isinstance(given, list | tuple):
        return (_answer(given),)
    if not 0 < len(given) <= MAX_ENTRIES:
        raise Invalid(f"must list from 1 to {MAX_ENTRIES:,} answers", show_value=False)
    is_lookup = isinstance(given[0], Mapping | Entry)
    answers: list[Any] = []
    for index, each in enumerate(given):
        with at(index, each):
            if isinstance(each, Mapping | Entry) != is_lookup:
                fix = "List either answers in order, or entries with when and value."
                raise Invalid("is not like the first", fix, show_value=False)
            answers.append(Entry.model_validate(each) if is_lookup else _answer(each))
    return tuple(answers)


Returns = Annotated[tuple[str, ...] | tuple[Entry, ...], validated_by(_returns)]
"""Either answers in the order of the calls, of which the last repeats, or a lookup."""


def _takes_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") != "object":
        raise Invalid('must have "type: object", as arguments are named', show_value=False)
    return schema


class MockTool(Declared):
    """A tool of a mock server: what the model is shown of it, and what it answers."""

    name: ToolName
    description: str = ""

    parameters: dict[str, Literal["string", "integer", "number", "boolean"]] = Field(
        default_factory=dict
    )
    """A short form of a schema in which these arguments are required and no other is allowed."""

    input_schema: Annotated[JsonSchema, AfterValidator(_takes_an_object)] | None = None
    returns: Returns = ("",)

    hints: ClassVar[Mapping[str, str]] = {"schema": 'Did you mean "input_schema"?'}

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """The JSON Schema of the tool's arguments."""
        return self.input_schema or {
            "type": "object",
            "properties": {name: {"type": type} for name, type in self.parameters.items()},
            "required": list(self.parameters),
            "additionalProperties": False,
        }

    def check_arguments(self, arguments: Mapping[str, object]) -> None:
        """Raise `Invalid` for an argument that no call could have."""
        schema = self.arguments_schema
        if schema.get("additionalProperties") is not False or "patternProperties" in schema:
            return
        known = schema.get("properties", {})
        for name in arguments.keys() - known.keys():
            problem = f'names "{name}", which is no argument of {self.name}'
            raise Invalid(problem, suggest(name, known), show_value=False)

    @model_validator(mode="after")
    def _can_answer(self) -> Self:
        if self.parameters and self.input_schema:
            raise Invalid("has both parameters and input_schema", "Keep one.", show_value=False)
        earlier: list[dict[str, Any]] = []
        for index, entry in enumerate(self.returns):
            if isinstance(entry, Entry):
                with at("returns", entry), at(index, entry):
                    self._check_entry(entry, earlier)
                earlier.append(entry.when or {})
        return self

    def _check_entry(self, entry: Entry, earlier: list[dict[str, Any]]) -> None:
        with at("when", entry.when):
            if entry.when == {}:
                raise Invalid("is empty", "For a fallback, leave it out.", show_value=False)
            self.check_arguments(entry.when or {})
        for index, when in enumerate(earlier):
            if is_subset(when, entry.when or {}):
                problem = f"can never be reached, as returns[{index}] answers all of its calls"
                raise Invalid(problem, "Put the narrower entry first.", show_value=False)


def _unique_names(tools: tuple[MockTool, ...]) -> tuple[MockTool, ...]:
    seen = set()
    for index, tool in enumerate(tools):
        with at(index, tool):
            if tool.name in seen:
                problem = f'is a second tool named "{tool.name}"'
                raise Invalid(problem, "Keep one.", show_value=False)
        seen.add(tool.name)
    return tools


UNIQUE_NAMES = AfterValidator(_unique_names)


class Mock(Declared):
    """An MCP server in the sandbox whose tools give canned answers.

    Args:
        tools: One or more tools. Each is a mapping with a `name`, and optionally a `description`,
            its `parameters` or a whole `input_schema`, and what it `returns`: text, a mapping to
            send as JSON, a list of texts to answer with in order, or a list of entries with `when`
            and `value`.

    Example:
        ```python
        from pytest_reeval import Environment, mcp

        clock = mcp.mock([{"name": "now", "description": "Tells the time.", "returns": "noon"}])
        tools = Environment("tools", mcp={"clock": clock})
        ```
    """

    kind: Literal["mock"] = "mock"
    tools: Annotated[tuple[MockTool, ...], ONE_OR_MORE, NOT_EMPTY, UNIQUE_NAMES]

    called = "mcp.mock"
    positional = ("tools",)

    @property
    def secrets(self) -> list[Secret]:
        return []
