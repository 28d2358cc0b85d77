"""What the declarations of an environment's parts are validated with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, PlainValidator, ValidationError

from pytest_reeval.spec.declared import Declared, Invalid, Unknown, current_origin
from pytest_reeval.spec.errors import ReevalError, suggest
from pytest_reeval.spec.globs import matcher
from pytest_reeval.spec.values import ONE_OR_MORE, HostPath, Text


@contextmanager
def at(key: str | int, value: object) -> Iterator[None]:
    """Add `key` to the field that a mistake is reported under."""
    try:
        yield
    except Invalid as error:
        raise ValidationError.from_exception_data(
            "", [{"type": "value_error", "loc": (key,), "input": value, "ctx": {"error": error}}]
        ) from None


def one_of(tag: str, models: Mapping[str, type[Declared]], example: str) -> PlainValidator:
    """Turn data into the model that its `tag` names."""

    def validate(value: object) -> object:
        if isinstance(value, tuple(models.values())):
            return value
        if not isinstance(value, Mapping) or tag not in value:
            raise Invalid(f"must be such as {example}, or a mapping with a {tag}", show_value=False)
        name = str(value[tag])
        if name not in models:
            raise Unknown(tag, name, suggest(name, models))
        return models[name].model_validate(value)

    return PlainValidator(validate)


def inner_path(path: str) -> str:
    """Tidy a relative path that stays inside its folder. Raises `Invalid`."""
    if "\\" in path:
        raise Invalid("has a backslash", "Use forward slashes, as in docs/api.md.")
    tidy = PurePosixPath(path)
    if tidy.is_absolute() or ".." in tidy.parts or "\0" in path:
        raise Invalid("must be a relative path that never uses ..")
    return str(tidy)


def sandbox_path(path: str) -> str:
    """Tidy a path in the workspace or, after `~/`, in the home folder. Raises `Invalid`."""
    if path.startswith("/") or ".." in path.split("/"):
        raise Invalid(
            "is outside the sandbox's folders",
            "Paths are relative to the workspace, or start with ~/ for the home folder, "
            "and never use ..",
            show_value=False,
        )
    return inner_path(path)


def beside_declaration(path: str) -> str:
    return str((current_origin().folder / Path(path).expanduser()).resolve())


def _existing(path: Path, what: str, found: bool) -> Path:
    if not found:
        problem = f"is not a {what}" if path.exists() else "does not exist"
        fix = "Paths are relative to the file that declares them."
        raise Invalid(f"names {path}, which {problem}", fix, show_value=False)
    return path


def _glob(pattern: str) -> str:
    try:
        matcher([pattern])
    except ReevalError:
        raise Invalid("must be a pattern as in a .gitignore") from None
    return pattern


InnerPath = Annotated[Text, AfterValidator(inner_path)]
SandboxPath = Annotated[Text, AfterValidator(sandbox_path)]
HostFile = Annotated[HostPath, AfterValidator(lambda p: _existing(p, "file", p.is_file()))]
HostFolder = Annotated[HostPath, AfterValidator(lambda p: _existing(p, "folder", p.is_dir()))]
Globs = Annotated[tuple[Annotated[Text, AfterValidator(_glob)], ...], ONE_OR_MORE]
