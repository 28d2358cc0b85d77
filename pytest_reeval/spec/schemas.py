"""The JSON and the JSON Schemas that users write."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pytest_reeval.common.text import one_line
from pytest_reeval.spec.declared import Invalid

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise Invalid("must hold only JSON values", show_value=False) from None


def validator_of(schema: dict[str, Any]) -> Validator:
    """Return a validator that never fetches a `$ref`. Raise `Invalid` for a bad schema."""
    return _validator(json.dumps(schema))


@functools.lru_cache(maxsize=256)
def _validator(text: str) -> Validator:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    is_named = isinstance(schema.get("$schema"), str)
    dialect = validator_for(schema, Draft202012Validator) if is_named else Draft202012Validator
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        problem = f"is no valid JSON Schema at {error.json_path}: {one_line(error.message)}"
        raise Invalid(problem, show_value=False) from None
    resource = Resource.from_contents(schema, DRAFT202012)
    for reference in _dangling(resource, Registry().resolver_with_root(resource)):
        problem = f'has a $ref to "{one_line(reference)}", which is not in the schema'
        raise Invalid(problem, "Put what it refers to under $defs.", show_value=False)
    validator = dialect(schema, registry=Registry())
    try:
        validator.is_valid(None)
    except RecursionError:
        raise Invalid("has a $ref that leads only back to itself", show_value=False) from None
    return validator


def _dangling(resource: Any, resolver: Any) -> Iterator[str]:
    """Yield each `$ref` that leads to nothing in the schema."""
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")):
        try:
            resolver.lookup(reference)
        except (Unresolvable, ValueError):
            yield reference
    for inner in resource.subresources():
        yield from _dangling(inner, resolver.in_subresource(inner))


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    validator_of(schema)
    return schema


JsonObject = Annotated[dict[str, Any], BeforeValidator(_as_json)]
JsonSchema = Annotated[JsonObject, AfterValidator(_schema)]
