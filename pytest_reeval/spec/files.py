"""The files that a sandbox starts with."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pytest_reeval.spec.declared import Declared, Invalid
from pytest_reeval.spec.validators import (
    Globs,
    SandboxPath,
    at,
    sandbox_path,
    validated_by,
)
from pytest_reeval.spec.values import Flag, HostPath


class File(Declared):
    """A file on your machine, to copy into the sandbox.

    Args:
        path: Where the file is, relative to the file that declares it.

    Example:
        ```python
        from pytest_reeval import Environment, file

        documented = Environment("documented", files={"docs/api.md": file("../api.md")})
        ```
    """

    kind: Literal["file"] = "file"
    path: HostPath

    positional = ("path",)


class Directory(Declared):
    """A folder on your machine, to copy into the sandbox as it is now, committed or not.

    Args:
        path: Where the folder is, relative to the file that declares it.
        into: Where its files go, relative to the workspace or starting with `~/`.
        glob: One or more patterns, as in a `.gitignore`, of the files to copy. By default all are
            copied.
        default_ignores: Leave out `.git`, `.env` files, installed dependencies and caches.

    Example:
        ```python
        from pytest_reeval import Environment, directory

        vendor = directory("../vendor", into="vendor", glob=["*.js", "!*.min.js"])
        shop = Environment("shop", files=[directory("fixtures/shop"), vendor])
        ```
    """

    kind: Literal["directory"] = "directory"
    path: HostPath
    into: SandboxPath = "."
    glob: Globs = ()

    default_ignores: Flag = True

    positional = ("path",)


Content = str | bytes | File | tuple[Directory, ...]


def _content(value: object) -> Content:
    match value:
        case str() | bytes():
            return value
        case File() | {"kind": "file"}:
            return File.model_validate(value)
        case Directory() | {"kind": "directory"}:
            return (Directory.model_validate(value),)
        case (Directory(), *_):
            return tuple(map(Directory.model_validate, value))
        case Path():
            return _content({"kind": "directory" if value.is_dir() else "file", "path": value})
    raise Invalid("must be text, bytes, file() or directory()")


def _entries(given: object) -> list[tuple[object, object]]:
    """Flatten each form that `files` takes into pairs of a path and what goes there."""
    match given:
        case Directory() | {"kind": "directory", "path": _}:
            return [(".", given)]
        case File() | {"kind": "file", "path": _}:
            file = File.model_validate(given)
            return [(file.path.name, file)]
        case Mapping():
            return list(given.items())
        case list() | tuple():
            return [entry for part in given for entry in _entries(part)]
    raise Invalid("must be a directory(), or map each path to text, bytes, file() or directory()")


def _files(given: object) -> dict[str, Content]:
    files: dict[str, Content] = {}
    for key, value in _entries(given):
        with at(str(key), value):
            path, content = sandbox_path(str(key)), _content(value)
            earlier = files.get(path)
            if isinstance(content, tuple):
                content = (*earlier, *content) if isinstance(earlier, tuple) else content
            elif path in (".", "~") or not posixpath.basename(str(key)):
                raise Invalid("names a folder", "Add the file's name.", show_value=False)
        files[path] = content
    return files


def _rules(value: object) -> str | File:
    content = _content(value) if isinstance(value, str | File | Path | Mapping) else None
    if not isinstance(content, str | File):
        raise Invalid("must be text or a file()")
    return content


Files = Annotated[dict[str, Content], validated_by(_files)]
"""What is put at each path. Several folders can be merged into one path."""

Rules = Annotated[str | File, validated_by(_rules)]
