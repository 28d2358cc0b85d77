"""What an exception that an eval raised shows of where it came from."""

from __future__ import annotations

import ast
import linecache
import os
import re
import traceback
from contextlib import suppress
from datetime import datetime
from inspect import CO_COROUTINE, isfunction
from itertools import dropwhile
from types import CodeType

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

    def has_name(self, *names: str) -> bool:
        """Whether the code that was running, or a function that it names, uses any of these."""
        pending = [(frame.f_code, frame.f_globals) for frame, _ in self._steps]
        seen = set[CodeType]()
        while pending:
            code, variables = pending.pop()
            if not set(names).isdisjoint(code.co_names):
                return True
            seen.add(code)
            functions = filter(isfunction, map(variables.get, code.co_names))
            pending += [(f.__code__, f.__globals__) for f in functions if f.__code__ not in seen]
        return False

    def is_raised_in(self, module: str) -> bool:
        return bool(self._steps) and self._steps[-1][0].f_globals.get("__name__") == module

    def has_function(self, name: str, older_than: datetime) -> bool:
        """Whether the code that failed knows such a function of its own or of a library."""
        function = self._steps[-1][0].f_globals.get(name) if self._steps else None
        return isfunction(function) and not is_newer(function.__code__.co_filename, older_than)

    def has_literal(self, text: str) -> bool:
        constants = (each for frame, _ in self._steps for each in frame.f_code.co_consts)
        return any(isinstance(each, str) and text in each for each in constants)

    def variable(self, name: str) -> object:
        """One of the eval's own, or None."""
        return self._steps[0][0].f_locals.get(name) if self._steps else None

    def has_code_newer_than(self, moment: datetime) -> bool:
        """Whether it passes through `exec`, or through a module that was written since then."""
        # A dataclass's methods are made with `exec` too.
        codes = (frame.f_code for frame, _ in self._steps)
        files = [code.co_filename for code in codes if "__create_fn__" not in code.co_qualname]
        if isinstance(self._error, ImportError) and self._error.path:
            files.append(self._error.path)
        # The outermost is the eval's own, even if it has just been saved again.
        return any(is_newer(file, moment) for file in set(files) - set(files[:1]))

    def is_on_our_object(self) -> bool:
        """Whether what failed is as plain as `c.turns()`, `await c.n` or `with c.soft`."""
        plain = re.match(r"(?:await |with |async with )?(\w+)\.\w+(?![\w.\[])", self._source())
        return plain is not None and is_ours(self._steps[-1][0].f_locals.get(plain[1]))

    def has_computed_arguments(self) -> bool:
        """Whether the call that failed was given something that the eval had worked out."""
        code = self._steps[-1][0].f_code if self._steps else None
        own = {"c", *code.co_varnames[code.co_argcount :], *code.co_cellvars} if code else set()
        with suppress(SyntaxError):
            for call in ast.walk(ast.parse(f"({self._source()})")):
                if isinstance(call, ast.Call):
                    arguments = (n for a in (*call.args, *call.keywords) for n in ast.walk(a))
                    return any(isinstance(node, ast.Name) and node.id in own for node in arguments)
        return False

    def _source(self) -> str:
        """Of the innermost expression that is not in this package."""
        if not self._steps or not (place := self._steps[-1][1]).lineno:
            return ""
        numbers = range(place.lineno, (place.end_lineno or place.lineno) + 1)
        lines = [linecache.getline(place.filename, number).encode() for number in numbers]
        lines[-1] = lines[-1][: place.end_colno]
        return b"".join(lines)[place.colno :].decode(errors="replace")


def is_newer(file: str, moment: datetime) -> bool:
    if not os.path.isfile(file):
        return not file.startswith(("<frozen ", "<attrs "))
    # A file's time comes from a coarser clock.
    return os.path.getctime(file) > moment.timestamp() - 0.01
