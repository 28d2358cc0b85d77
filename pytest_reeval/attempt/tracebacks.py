"""What an exception that an eval raised shows of where it came from."""

from __future__ import annotations

import ast
import linecache
import os
import re
import traceback
from contextlib import suppress
from datetime import datetime
from inspect import CO_COROUTINE
from itertools import dropwhile

_PACKAGE = __name__.partition(".")[0]


def is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == _PACKAGE


class Traceback:
    def __init__(self, error: BaseException) -> None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        places = traceback.extract_tb(error.__traceback__)
        self._error = error
        steps = (
            (frame, place)
            for frame, place in zip(frames, places, strict=False)
            if not str(frame.f_globals.get("__name__")).startswith(f"{_PACKAGE}.")
        )
        # The eval is the first coroutine. Before it come pytest and its plugins.
        self._steps = list(dropwhile(lambda s: not s[0].f_code.co_flags & CO_COROUTINE, steps))

    def comes_of(self, *kinds: type[BaseException]) -> bool:
        """Whether it is one of these, or a library's wrapping of one."""
        error: BaseException | None = self._error
        while error and not isinstance(error, kinds):
            error = error.__context__
        return error is not None

    def has_name(self, name: str) -> bool:
        """Whether the code that was running uses an attribute or a global of this name."""
        return any(name in frame.f_code.co_names for frame, _ in self._steps)

    def has_literal(self, text: str) -> bool:
        constants = (each for frame, _ in self._steps for each in frame.f_code.co_consts)
        return any(isinstance(each, str) and text in each for each in constants)

    def variable(self, name: str) -> object:
        """One of the eval's own, or None."""
        return self._steps[0][0].f_locals.get(name) if self._steps else None

    def has_code_newer_than(self, moment: datetime) -> bool:
        """Whether it passes through `exec`, or through a module that was written since then."""
        files = [place.filename for _, place in self._steps]
        if isinstance(self._error, ImportError) and self._error.path:
            files.append(self._error.path)
        # The outermost is the eval's own, even if it has just been saved again.
        return any(_is_newer(file, moment) for file in set(files) - set(files[:1]))

    def is_on_our_object(self) -> bool:
        """Whether what failed is as plain as `c.turns()`, `await c.n` or `with c.soft`."""
        plain = re.match(r"(?:await |with |async with )?(\w+)\.\w+(?![\w.\[])", self._source())
        return plain is not None and is_ours(self._steps[-1][0].f_locals.get(plain[1]))

    def has_computed_arguments(self) -> bool:
        """Whether the call that failed was given anything but literals."""
        with suppress(SyntaxError):
            for call in ast.walk(ast.parse(f"({self._source()})")):
                if isinstance(call, ast.Call):
                    arguments = (n for a in (*call.args, *call.keywords) for n in ast.walk(a))
                    return any(isinstance(node, ast.Name) for node in arguments)
        return False

    def _source(self) -> str:
        """Of the innermost expression that is not in this package."""
        if not self._steps or not (place := self._steps[-1][1]).lineno:
            return ""
        numbers = range(place.lineno, (place.end_lineno or place.lineno) + 1)
        lines = [linecache.getline(place.filename, number).encode() for number in numbers]
        lines[-1] = lines[-1][: place.end_colno]
        return b"".join(lines)[place.colno :].decode(errors="replace")


def _is_newer(file: str, moment: datetime) -> bool:
    if not os.path.isfile(file):
        return not file.startswith("<frozen ")
    # A file's time comes from a coarser clock.
    return os.path.getctime(file) > moment.timestamp() - 0.01
