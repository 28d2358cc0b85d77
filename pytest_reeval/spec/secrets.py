"""Secrets, and the variables of a sandbox."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, GetPydanticSchema, model_validator

from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.spec.declared import Declared, Invalid
from pytest_reeval.spec.egress import HostPattern
from pytest_reeval.spec.validators import at, validated_by
from pytest_reeval.spec.values import ONE_OR_MORE, Flag

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
"""`${NAME}` or `${NAME:-default}`."""

# The kernel refuses to start a command that has a longer variable.
MAX_VARIABLE_BYTES = 120 * 1024


def _variable_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Invalid("must be a variable's name: letters, digits and _", show_value=False)
    return name


class Secret(Declared):
    """The value of one of your machine's variables, which is never printed or recorded.

    A secret in `env` needs either `hosts` or `expose=True`.

    Args:
        name: The variable on your machine. The default is the name that the secret is declared
            under.
        hosts: One or more hosts. The sandbox gets a placeholder, which is replaced with the value
            in requests to these hosts.
        expose: Give the sandbox the real value.
        optional: Go on without the secret if the variable is unset or empty. Otherwise that is an
            infra error.
        to: Who gets the secret. "checks" gives it only to setup steps and the eval's own commands.

    Example:
        ```python
        from pytest_reeval import Environment, secret

        payments = Environment("payments", env={"STRIPE_KEY": secret(hosts="api.stripe.com")})
        ```
    """

    kind: Literal["secret"] = "secret"

    name: Annotated[str, AfterValidator(_variable_name)] | None = None

    hosts: Annotated[tuple[HostPattern, ...], ONE_OR_MORE] = ()

    expose: Flag = False

    optional: Flag = False
    to: Literal["agent", "checks"] = "agent"

    positional = ("name",)
    hints: ClassVar[Mapping[str, str]] = {
        "value": "Set the value in the environment or .env.local, and give the variable's name."
    }

    @property
    def variable(self) -> str:
        assert self.name, "a secret is named when it is declared under a key"
        return self.name

    @model_validator(mode="before")
    @classmethod
    def _from_is_name(cls, data: object) -> object:
        if isinstance(data, Mapping) and "name" not in data:
            return {"name" if key == "from" else key: value for key, value in data.items()}
        return data

    @model_validator(mode="after")
    def _has_hosts_or_expose(self) -> Self:
        if self.hosts and self.expose:
            raise Invalid("has both hosts and expose", "Keep one of them.", show_value=False)
        return self


_Validate = Callable[[object, object], str | Secret]


def secrets_in(value: str | Secret) -> list[Secret]:
    """Return a header's value if it is a secret, or else the variables that its text refers to."""
    if isinstance(value, Secret):
        return [value]
    return [Secret(name=r[1], optional=r[2] is not None) for r in REFERENCE.finditer(value)]


def text_or_secret(value: object) -> str | Secret:
    match value:
        case Secret() | {"kind": _}:
            return Secret.model_validate(value)
        case str() if "\0" in value or len(value.encode(errors="replace")) > MAX_VARIABLE_BYTES:
            problem = f"must have no NUL and at most {MAX_VARIABLE_BYTES} bytes"
            raise Invalid(problem, "Put it in files.", show_value=False)
        case str() | int() if not isinstance(value, bool):
            return str(value)
    raise Invalid("must be text or a secret()", "Put quotes around it.", show_value=False)


def _variable(key: object, value: object) -> str | Secret:
    name = _variable_name(key)
    checked = text_or_secret(value)
    if isinstance(checked, str):
        if checked and looks_secret(name):
            fix = "Pass it with secret(hosts=[...]), so that it is redacted and never recorded."
            raise Invalid("is a literal string", fix, show_value=False)
        return checked
    if not checked.hosts and not checked.expose:
        raise Invalid(
            "is a secret with neither hosts nor expose",
            "Add hosts=[...] to send it only to those hosts, "
            "or expose=True to put its real value in the sandbox.",
            show_value=False,
        )
    return checked.model_copy(update={"name": checked.name or name})


def _build_argument(key: object, value: object) -> str:
    name, checked = _variable_name(key), text_or_secret(value)
    if isinstance(checked, Secret) or (checked and looks_secret(name)):
        fix = (
            "A build argument stays in the image, so do that step in setup with the secret in env. "
            "Write a throwaway value as the default of its ARG line."
        )
        raise Invalid("is a secret", fix, show_value=False)
    return checked


def validated_mapping(noun: str, validate: _Validate, given: object) -> dict[str, str | Secret]:
    """Validate a mapping of text and secrets. Its errors call each key a `noun`."""
    if not isinstance(given, Mapping):
        raise Invalid(f"must map each {noun} to text or a secret()", show_value=False)
    validated = {}
    for name, value in given.items():
        with at(str(name), value):
            validated[name] = validate(name, value)
    return validated


def mapping_of(noun: str, validate: _Validate) -> GetPydanticSchema:
    return validated_by(lambda given: validated_mapping(noun, validate, given))


Variables = Annotated[dict[str, str | Secret], mapping_of("name", _variable)]
"""The type of every `env` option."""

BuildArguments = Annotated[dict[str, str], mapping_of("name", _build_argument)]
