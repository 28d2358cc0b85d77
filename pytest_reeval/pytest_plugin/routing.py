"""Giving each attempt its own output and logs, and masking what goes straight to the user."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

import pytest

from pytest_reeval.results.redaction import Redactor

owner: ContextVar[Output | None] = ContextVar("output", default=None)


class Output:
    """What one eval's body prints and logs while it runs beside others."""

    def __init__(self) -> None:
        self.held = {name: io.StringIO() for name in ("stdout", "stderr", "log")}

    def add_to(self, item: pytest.Item) -> None:
        for name, buffer in self.held.items():
            item.add_report_section("call", name, buffer.getvalue())


class _Stream:
    def __init__(self, name: str, real: TextIO, redactor: Redactor, *, captures: bool) -> None:
        self._name = name
        self._real = real
        self._redactor = redactor
        self._captures = captures

    def write(self, text: str) -> int:
        if self._captures and (output := owner.get()):
            return output.held[self._name].write(text)
        self._real.write(self._redactor.text(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Logs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if output := owner.get():
            print(self.format(record), file=output.held["log"])


class _Masking(logging.Formatter):
    def __init__(self, formatter: logging.Formatter, redactor: Redactor) -> None:
        self._formatter = formatter
        self._redactor = redactor

    def format(self, record: logging.LogRecord) -> str:
        return self._redactor.text(self._formatter.format(record))


def _is_unowned(record: logging.LogRecord) -> bool:
    return owner.get() is None


@contextmanager
def routed(config: pytest.Config, redactor: Redactor) -> Iterator[None]:
    """Hold this wherever pytest's loop may turn, which is also during any async fixture."""
    with ExitStack() as undo:
        for name in ("stdout", "stderr"):
            real = getattr(sys, name)
            stream = _Stream(name, real, redactor, captures=config.getoption("capture") != "no")
            setattr(sys, name, stream)
            undo.callback(_restore, name, stream, real)
        if plugin := config.pluginmanager.get_plugin("logging-plugin"):
            root, handler = logging.getLogger(), _Logs(plugin.log_level or 0)
            handler.setFormatter(plugin.formatter)
            root.addHandler(handler)
            undo.callback(root.removeHandler, handler)
            if plugin.log_level is not None and plugin.log_level < root.level:
                undo.callback(root.setLevel, root.level)
                root.setLevel(plugin.log_level)
            for others in (plugin.report_handler, plugin.caplog_handler):
                others.addFilter(_is_unowned)
                undo.callback(others.removeFilter, _is_unowned)
            for live in (plugin.log_cli_handler, plugin.log_file_handler):
                undo.callback(live.setFormatter, live.formatter)
                live.setFormatter(_Masking(live.formatter, redactor))
        yield


def _restore(name: str, stream: _Stream, real: TextIO) -> None:
    # A fixture such as capsys, or the debugger, may have put its own stream there since.
    if getattr(sys, name) is stream:
        setattr(sys, name, real)
