"""The base of everything that users declare, and the wording of their mistakes."""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic.alias_generators import to_snake

from pytest_reeval.common.docstrings import with_inherited_arguments
from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.common.text import clip, shown


@dataclass(frozen=True)
class Origin:
    """Where a declaration is written. Errors show `name`, and paths are relative to `folder`."""

    name: str
    folder: Path
    is_config_file: bool = False


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin:
    """Return the origin of the data that is being validated, or else the user's calling line."""
    if origin := _origin.get():
        return origin
    frame = inspect.currentframe()
    while frame and frame.f_back and _is_library_code(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    assert frame
    path = Path(frame.f_code.co_filename).absolute()
    return Origin(f"{shown(path)}:{frame.f_lineno}", path.parent)


def _is_library_code(module: str) -> bool:
    return module.partition(".")[0] in ("pytest_reeval", "pydantic", "contextlib")


class Invalid(ValueError):
    """A validator's error, which is shown as "FIELD in ORIGIN `problem` (got VALUE). `fix`"."""

    def __init__(self, problem: str, fix: str = "", *, show_value: bool = True) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        self.show_value = show_value


class Unknown(Invalid):
    """A validator's error for a name, shown as "unknown `what` `name` in ORIGIN. `fix`"."""

    def __init__(self, what: str, name: object, fix: str) -> None:
        super().__init__(f'unknown {what} "{name}"', fix)
        self.name = name


@contextmanager
def validating(origin: Origin) -> Iterator[None]:
    """Treat what the block validates as written at `origin`, and raise its first mistake."""
    token = _origin.set(origin)
    try:
        yield
    except ValidationError as error:
        raise _explain(error.errors()[0], origin) from None
    finally:
        _origin.reset(token)


def _explain(mistake: Mapping[str, Any], origin: Origin) -> ReevalError:
    """Turn one of pydantic's errors into a line that names the field, the problem and the fix."""
    field = field_path(mistake["loc"])
    if origin.is_config_file:
        field = re.sub(r"(?<=[a-z])_\b", "", field)  # Only Python has to write from_.
    subject = f"{field} in {origin.name}" if field else origin.name
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, Unknown):
        return ReevalError(Code.UNKNOWN_OPTION, f"{cause.problem} in {subject}. {cause.fix}")
    given = mistake["input"]
    if mistake["type"] == "missing":
        cause = Invalid("is missing", show_value=False)
    elif isinstance(given, type) and issubclass(given, Declared):
        cause = Invalid("was never called", f"Write {given.public_name()}(...).", show_value=False)
    elif mistake["type"] == "model_type" and not origin.is_config_file:
        cause = Invalid(f"must be a mapping or {_with_article(mistake['ctx']['class_name'])}")
    elif mistake["type"] in ("model_type", "dict_type"):
        cause = Invalid("must be a mapping")
    elif mistake["type"] == "tuple_type":
        cause = Invalid("must be a list")
    elif not isinstance(cause, Invalid):
        problem = str(cause or mistake["msg"].replace("'", '"'))
        cause = Invalid(problem.replace("Input should", "must"))
    message = f"{subject} {cause.problem}"
    if cause.show_value and field:
        message += f" (got {clip(_shown(given), 80)})"
    return ReevalError(Code.INVALID_OPTION, f"{message}. {cause.fix}" if cause.fix else message)


def _with_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "AEIOU" else f"a {noun}"


def _shown(value: object, depth: int = 3) -> str:
    """Return the value much as it was written, but without anything that may be a secret."""
    match value:
        case Declared():
            return f"{value.public_name()}(...)"
        case Mapping() | list() | tuple() if not depth:
            return "..."
        case Mapping():
            entries = (
                f"{_shown(key)}: {'...' if looks_secret(str(key)) else _shown(item, depth - 1)}"
                for key, item in islice(value.items(), 20)
            )
            return f"{{{', '.join(entries)}}}"
        case list() | tuple():
            return f"[{', '.join(_shown(item, depth - 1) for item in value[:20])}]"
        case str():
            return json.dumps(_without_secrets(value[:1000]), ensure_ascii=False)
        case bool() | None:
            return json.dumps(value)
    return _without_secrets(str(value)[:1000])


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and looks_secret(name):
            text = text.replace(value, f"${name}")
    return re.sub(r"(?<=//)[^/\s]*@", "...@", text)


def field_path(steps: Iterable[str | int]) -> str:
    """Format the location of a pydantic error, as in `skills[0].path`."""
    return "".join(map(_step, steps)).lstrip(".")


def _step(part: str | int) -> str:
    if part == "[key]":
        return ""
    return f".{part}" if str(part).isidentifier() else f"[{json.dumps(part, ensure_ascii=False)}]"


def _keep_only_the_summary(schema: dict[str, Any]) -> None:
    """Cut a model's description in a JSON Schema, since the rest of a docstring is about Python."""
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].partition("\n\n")[0].split())


class Declared(BaseModel):
    """A frozen model that takes snake_case or camelCase keys and refuses any other."""

    # Most runs use a few of these models, so each is built when it is first used.
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, json_schema_extra=_keep_only_the_summary
    )

    called: ClassVar[str] = ""
    """The name that users call the class by, if that is not the class's name in snake_case."""

    positional: ClassVar[tuple[str, ...]] = ()
    """The fields that may be passed without a name, in order."""

    hints: ClassVar[Mapping[str, str]] = {}
    """What to do instead, for each key that people try and that is not a field."""

    def __init_subclass__(cls, **config: Any) -> None:
        super().__init_subclass__(**config)
        cls.__doc__ = with_inherited_arguments(cls.__doc__, cls.__mro__[1:])

    if not TYPE_CHECKING:

        def __init__(self, /, *args, **fields):
            caller = current_origin()
            name = f"{self.public_name()}() at {caller.name}"
            names = self.positional[: len(args)]
            if len(args) > len(names) or fields.keys() & names:
                takes = " and ".join(self.positional) or "nothing"
                message = f"{name} takes {takes} by position. Pass everything else by name, once."
                raise ReevalError(Code.INVALID_OPTION, message)
            with validating(Origin(name, caller.folder)):
                super().__init__(**dict(zip(names, args, strict=True)), **fields)

        # Without this mark pydantic would call __init__ for nested data too, and an error's path
        # would lose its outer fields.
        __init__.__pydantic_base_init__ = True

    @classmethod
    def public_name(cls) -> str:
        return cls.called or to_snake(cls.__name__)

    @classmethod
    def from_data(cls, data: object, origin: Origin) -> Self:
        with validating(origin):
            return cls.model_validate(data)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: object) -> object:
        # In YAML, a key is null if all that was under it is commented out. Such a key counts as not
        # set.
        is_file = (origin := _origin.get()) and origin.is_config_file
        if not isinstance(data, Mapping):
            return {} if is_file and data is None else data
        fields = {name.rstrip("_"): name for name in cls.model_fields}
        normalized: dict[str, object] = {}
        for key, value in data.items():
            word = key if key in fields else to_snake(str(key)).rstrip("_")
            if word not in fields:
                raise Unknown("option", key, cls.hints.get(word) or suggest(word, fields))
            if fields[word] in normalized:
                raise Invalid(f"sets {word} twice", "Keep one spelling.", show_value=False)
            if value is not None or not is_file or cls.model_fields[fields[word]].default is None:
                normalized[fields[word]] = value
        return normalized


D = TypeVar("D", bound=Declared)


class Cascading(Declared):
    """Options that can be set at several levels."""

    accumulating: ClassVar[tuple[str, ...]] = ()
    """The lists and mappings that each level adds to instead of replacing."""

    def over(self, weaker: D) -> D:
        """Return a copy of `weaker` with the options that are set here. Nested ones merge too."""
        merged = {}
        for name in self.model_fields_set & vars(weaker).keys():
            value, below = getattr(self, name), getattr(weaker, name)
            if isinstance(value, Cascading):
                value = value.over(below)
            elif name in self.accumulating:
                value = below | value if isinstance(value, dict) else (*below, *value)
            merged[name] = value
        return weaker.model_copy(update=merged)


def must(requirement: str) -> WrapValidator:
    """Return a validator that words any failure of its type as "must `requirement`"."""

    def validate(value: object, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise Invalid(f"must {requirement}") from None

    return WrapValidator(validate)


@functools.cache
def registered(group: str) -> dict[str, EntryPoint]:
    """Return the entry points of a group, by name."""
    return {entry.name: entry for entry in entry_points(group=group)}


def by_kind(group: str, example: str) -> BeforeValidator:
    """Return a validator that turns a mapping into the model registered under its `kind`."""

    def validate(value: object) -> object:
        if isinstance(value, Declared):
            return value
        if not isinstance(value, Mapping) or "kind" not in value:
            raise Invalid(f"must be a mapping with a kind, such as {example}")
        kind = str(value["kind"]).replace("_", "-")
        if kind not in registered(group):
            raise Unknown("kind", kind, suggest(kind.lower(), registered(group)))
        return registered(group)[kind].load().model_validate({**value, "kind": kind})

    return BeforeValidator(validate)
