"""The small value types that options are made of."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WrapValidator

from pytest_reeval.spec.declared import Invalid, current_origin, must

MAX_HOURS = 1000

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h)")


def seconds(value: object) -> float:
    """Return a duration's length in seconds. Raise `Invalid` if the value is not a duration."""
    match value:
        case timedelta():
            length = value.total_seconds()
        case str() if parts := DURATION.fullmatch(value.strip()):
            length = float(parts[1]) * _UNITS[parts[2]]
        case int() | float() if not isinstance(value, bool):
            if value > 0 and current_origin().is_config_file:
                raise Invalid("needs a unit", f'Write "{value}s" or "{value}m".')
            length = value
        case _:
            raise Invalid('must be a duration such as "500ms", "90s", "15m" or "1h"')
    if not length > 0:
        raise Invalid("must be longer than zero")
    if length > MAX_HOURS * 3600:
        raise Invalid(f'must be at most "{MAX_HOURS}h"')
    return length


def show_seconds(length: float) -> str:
    """Format a duration for people, as in 40ms, 2.5s, 15m or 1h 30m."""
    if length < 0.9995:
        return f"{length * 1000:.0f}ms"
    if length < 59.95:
        return f"{round(length, 1):g}s"
    minutes, rest = divmod(round(length), 60)
    parts = (
        zip(divmod(minutes, 60), "hm", strict=True)
        if minutes >= 60
        else ((minutes, "m"), (rest, "s"))
    )
    return " ".join(f"{count}{unit}" for count, unit in parts if count)


def beside_declaration(path: str | Path) -> Path:
    """Resolve a path against the folder of the file that declares it."""
    return (current_origin().folder / Path(path).expanduser()).resolve()


def _with_a_valid_port(url: str) -> str:
    if urlsplit(url).port == 0:
        raise Invalid("has port 0")
    return url


def _listed(value: object, handler: Callable[[object], object]) -> object:
    if isinstance(value, list | tuple):
        return handler(value)
    try:
        return handler([value])
    except ValidationError as error:
        # The user wrote no list, so the error's path must have no index.
        mistake: Any = error.errors()[0]
        mistake["loc"] = mistake["loc"][1:]
        raise ValidationError.from_exception_data(error.title, [mistake]) from None


Duration = Annotated[float, BeforeValidator(seconds)]
"""A length of time, which is stored in seconds."""

HostPath = Annotated[Path, must("be a path"), AfterValidator(beside_declaration)]
"""A path on the user's machine. It is written relative to its file, and stored absolute."""

Count = Annotated[int, Field(strict=True, ge=1), must("be a whole number of at least 1")]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1), must("be between 0 and 1")]
Flag = Annotated[bool, Field(strict=True), must("be true or false")]
Text = Annotated[str, Field(strict=True, pattern=r"\S"), must("be text that is not empty")]
Name = Annotated[
    str,
    Field(strict=True, pattern=r"^[^\W_][\w.@+-]*$", max_length=100),
    must("start with a letter or digit, and go on with those or . _ @ + -"),
]
Url = Annotated[
    str,
    Field(pattern=r"^https?://[^\s/]+\S*$"),
    AfterValidator(_with_a_valid_port),
    must("be an http(s) URL"),
]

ONE_OR_MORE = WrapValidator(_listed)
"""A validator that lets a single value stand for a list of one."""
