"""Lets each argument be described once, in the docstring of the class that declares it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable

_SECTION = re.compile(r"^Args:\n((?: .*\n)+)\n?", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): .*\n(?:     .*\n)*", re.MULTILINE)
_EXAMPLE = "\nExample:\n"


def arguments_in(docstring: str | None) -> dict[str, str]:
    """Return the lines of each entry in the `Args:` section, by the argument's name."""
    section = "".join(_SECTION.findall(inspect.cleandoc(docstring or "") + "\n"))
    return {entry[1]: entry[0] for entry in _ENTRY.finditer(section)}


def with_inherited_arguments(docstring: str | None, bases: Iterable[type]) -> str | None:
    """Return the docstring with the `Args:` entries of `bases` after its own.

    Only a docstring with an `Example:` is written for users, so any other is returned unchanged.
    """
    text = inspect.cleandoc(docstring or "")
    if _EXAMPLE not in text:
        return docstring
    entries = arguments_in(docstring)
    for base in bases:
        for name, entry in arguments_in(base.__doc__).items():
            entries.setdefault(name, entry)
    section = "\nArgs:\n" + "".join(entries.values())
    return _SECTION.sub("", text).replace(_EXAMPLE, section + _EXAMPLE, 1)
