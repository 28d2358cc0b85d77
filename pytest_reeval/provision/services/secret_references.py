"""Keeps a service's exposed secrets out of all that is hashed, cached or sent to a worker.

Until the service is launched, a reference stands in for each value.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.spec.backend import ServiceSpec
from pytest_reeval.spec.secrets import Secret

REFERENCE = re.compile(r"@@secret:(\w+)@@")


def with_references(env: Mapping[str, str | Secret]) -> dict[str, str]:
    return {
        name: f"@@secret:{value.variable}@@" if isinstance(value, Secret) else value
        for name, value in env.items()
    }


def with_values(
    spec: ServiceSpec, secrets: Iterable[Secret], variables: Mapping[str, str]
) -> ServiceSpec:
    """Fill in the references to `secrets`. A file cannot get any other variable by writing one."""
    declared = {secret.variable: secret for secret in secrets}

    def value_of(found: re.Match[str]) -> str:
        if not (secret := declared.get(found[1])):
            return found[0]
        if not variables.get(found[1]) and not secret.optional:
            raise ReevalError(
                Code.SECRET_UNSET,
                f"the secret {found[1]} for the service {spec.name} is not set. Set it in the "
                "environment or .env.local, or declare it with optional=True.",
            )
        return variables.get(found[1], "")

    def fill(text: str) -> str:
        return REFERENCE.sub(value_of, text)

    return replace(
        spec,
        env={name: fill(value) for name, value in spec.env.items()},
        texts={path: fill(text) for path, text in spec.texts.items()},
        entrypoint=spec.entrypoint and tuple(map(fill, spec.entrypoint)),
        command=spec.command and tuple(map(fill, spec.command)),
        check=spec.check and tuple(map(fill, spec.check)),
    )
