"""Rewords errors to say what they are about."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pytest_reeval.common.errors import Code, Exit, ReevalError
from pytest_reeval.spec.declared import Declared, Origin

D = TypeVar("D", bound=Declared)


@contextmanager
def about(what: str, code: Code | None = None) -> Iterator[None]:
    """Start each error's message with `what`. A usage error gets `code` instead, if that is given.

    Callers give a code after the plan has passed, when a mistake can no longer be in the config.
    """
    try:
        yield
    except OSError as error:
        raise ReevalError(code or Code.BAD_PART, f"{what}: {error}") from None
    except ReevalError as error:
        reported = code if code and error.code.exit is Exit.USAGE else error.code
        raise ReevalError(reported, f"{what}: {error}") from None


def arguments_of(call: str, model: type[D], given: object, folder: Path) -> D:
    """Validate what an eval has passed to `call`."""
    try:
        return model.from_data(given, Origin(call, folder))
    except ReevalError as error:
        raise ReevalError(Code.MISUSE, error.message) from None
