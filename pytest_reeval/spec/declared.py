"""The base of everything that users declare, and how its mistakes are worded."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic.alias_generators import to_snake

from pytest_reeval.spec.errors import Code, ReevalError, suggest


@dataclass(frozen=True)
class Origin:
    """Where a declaration is written: its name in errors, and what its paths are relative to."""

    name: str
    folder: Path
    is_config_file: bool = False


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin:
    """The origin of what is being validated: the data being read, or else the calling line."""
    if origin := _origin.get():
        return origin
    frame = inspect.currentframe()
    while frame and frame.f_back and _is_ours(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    assert frame
    path = Path(frame.f_code.co_filename).absolute()
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return Origin(f"{shown}:{frame.f_lineno}", path.parent)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("pytest_reeval", "pydantic", "contextlib")


class Invalid(ValueError):
    """Raised by a validator. It reads: FIELD in ORIGIN `problem` (got VALUE). `fix`"""

    def __init__(self, problem: str, fix: str = "", *, show_value: bool = True) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        self.show_value = show_value


class Unknown(Invalid):
    """Raised by a validator for a name. It reads: unknown `what` "`name`" in ORIGIN. `fix`"""

    def __init__(self, what: str, name: object, fix: str) -> None:
        super().__init__(f'unknown {what} "{name}"', fix)


@contextmanager
def validating(origin: Origin) -> Iterator[None]:
    """Validate as written at `origin`, and tell the first mistake in one line."""
    token = _origin.set(origin)
    try:
        yield
    except ValidationError as error:
        raise _explain(error.errors()[0], origin.name) from None
    finally:
        _origin.reset(token)


def _explain(mistake: Mapping[str, Any], where: str) -> ReevalError:
    field = "".join(map(_step, mistake["loc"])).lstrip(".")
    subject = f"{field} in {where}" if field else where
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, Unknown):
        return ReevalError(Code.UNKNOWN_OPTION, f"{cause.problem} in {subject}. {cause.fix}")
    if mistake["type"] == "missing":
        cause = Invalid("is missing", show_value=False)
    elif mistake["type"] in ("model_type", "dict_type"):
        cause = Invalid("must be a mapping")
    elif mistake["type"] == "tuple_type":
        cause = Invalid("must be a list")
    elif not isinstance(cause, Invalid):
        cause = Invalid(str(cause or mistake["msg"]).replace("Input should", "must"))
    message = f"{subject} {cause.problem}"
    if cause.show_value and field:
        value = json.dumps(mistake["input"], default=repr, ensure_ascii=False, skipkeys=True)
        message += f" (got {value if len(value) <= 80 else value[:77] + '...'})"
    return ReevalError(Code.INVALID_OPTION, f"{message}. {cause.fix}" if cause.fix else message)


def _step(part: str | int) -> str:
    if part == "[key]":
        return ""
    return f".{part}" if str(part).isidentifier() else f"[{json.dumps(part, ensure_ascii=False)}]"


class Declared(BaseModel):
    """A frozen model that takes snake_case or camelCase keys and refuses any other."""

    # Most runs use a few of these models, so each is built when it is first used.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    called: ClassVar[str] = ""
    """The name that users call this by, where it is not the class's own in snake_case."""

    positional: ClassVar[tuple[str, ...]] = ()
    """The fields that may be passed without a name, in order."""

    hints: ClassVar[Mapping[str, str]] = {}
    """For keys that people try and that are not fields, what to do instead."""

    if not TYPE_CHECKING:

        def __init__(self, /, *args, **fields):
            caller = current_origin()
            name = f"{self.called or to_snake(type(self).__name__)}() at {caller.name}"
            names = self.positional[: len(args)]
            if len(args) > len(names) or fields.keys() & names:
                takes = " and ".join(self.positional) or "nothing"
                message = f"{name} takes {takes} by position. Pass everything else by name, once."
                raise ReevalError(Code.INVALID_OPTION, message)
            with validating(Origin(name, caller.folder)):
                super().__init__(**dict(zip(names, args, strict=True)), **fields)

        # Keeps pydantic from calling __init__ on nested data, which would cut the field's path.
        __init__.__pydantic_base_init__ = True

    @classmethod
    def from_data(cls, data: object, origin: Origin) -> Self:
        with validating(origin):
            return cls.model_validate(data)

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            return data
        fields = {name.rstrip("_"): name for name in cls.model_fields}
        spelled: dict[str, object] = {}
        for key, value in data.items():
            word = to_snake(str(key)).rstrip("_")
            if word not in fields:
                raise Unknown("option", key, cls.hints.get(word) or suggest(word, fields))
            if fields[word] in spelled:
                raise Invalid(f"sets {word} twice", "Keep one spelling.", show_value=False)
            spelled[fields[word]] = value
        return spelled


def must(requirement: str) -> WrapValidator:
    """Word any failure of a type or a union as "must `requirement`"."""

    def validate(value: object, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise Invalid(f"must {requirement}") from None

    return WrapValidator(validate)


@functools.cache
def registered(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def by_kind(group: str, example: str) -> BeforeValidator:
    """Turn data with a `kind` into the model registered under it in an entry point group."""

    def validate(value: object) -> object:
        if isinstance(value, Declared):
            return value
        if not isinstance(value, Mapping) or "kind" not in value:
            raise Invalid(f"must be a mapping with a kind, such as {example}")
        kind = str(value["kind"]).replace("_", "-")
        if kind not in registered(group):
            raise Unknown("kind", kind, suggest(kind, registered(group)))
        return registered(group)[kind].load().model_validate({**value, "kind": kind})

    return BeforeValidator(validate)
