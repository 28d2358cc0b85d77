"""Text that was too long to keep whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, cast

from pytest_reeval.common.errors import ReevalError

__tracebackhide__ = True


class CutText:
    """Text with a gap. It answers the questions that its parts settle, and raises for all others.

    It is not a `str`, since `re` would search one and silently miss what was cut.
    """

    def __init__(self, parts: tuple[str, str, str], error: Callable[[], ReevalError]) -> None:
        self._parts = parts
        self._error = error

    @classmethod
    def of(cls, head: str, middle: str, tail: str, error: Callable[[], ReevalError]) -> str:
        """Return cut text that is typed as a `str`. `middle` is any part from between its ends."""
        return cast(str, cls((head, middle, tail), error))

    def __contains__(self, text: str) -> bool:
        return any(text in part for part in self._parts) or self._refuse()

    def startswith(self, prefix: str) -> bool:
        return self[: len(prefix)] == prefix

    def endswith(self, suffix: str) -> bool:
        return not suffix or self[-len(suffix) :] == suffix

    def __getitem__(self, key: slice) -> str:
        head, _, tail = self._parts
        if isinstance(key, slice) and key.step is None:
            start, stop = key.start or 0, key.stop
            if start >= 0 and stop is not None and 0 <= stop <= len(head):
                return head[key]
            if -len(tail) <= start < 0 and (stop is None or stop < 0):
                return tail[key]
        raise self._error()

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return "\n[...]\n".join(self._parts[:1] + tuple(filter(None, self._parts[1:])))

    def __repr__(self) -> str:
        return "<text that was cut>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(str, name):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *operands: object) -> NoReturn:
        raise self._error()

    __len__ = __iter__ = __add__ = __radd__ = __format__ = _refuse
