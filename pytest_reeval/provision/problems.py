"""Saying what a problem is about, and whose it is."""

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
    """Start each message with `what`. Once the plan is past, a mistake gets `code` instead."""
    try:
        yield
    except OSError as error:
        raise ReevalError(code or Code.BAD_PART, f"{what}: {error}") from None
    except ReevalError as error:
        told = code if code and error.code.exit is Exit.USAGE else error.code
        raise ReevalError(told, f"{what}: {error}") from None


def arguments_of(call: str, model: type[D], given: object, folder: Path) -> D:
    """Validate what an eval has passed to `call`."""
    try:
        return model.from_data(given, Origin(call, folder))
    except ReevalError as error:
        raise ReevalError(Code.MISUSE, error.message) from None
