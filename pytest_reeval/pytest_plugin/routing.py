"""Giving each attempt its own output and logs, while several run in one process."""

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
    """What one eval's body prints and logs. Unless it is `held`, that is passed on, redacted."""

    def __init__(self, redactor: Redactor, *, held: bool) -> None:
        self.redactor = redactor
        self.held = {name: io.StringIO() for name in ("stdout", "stderr", "log")} if held else {}

    def add_to(self, item: pytest.Item) -> None:
        for name, buffer in self.held.items():
            item.add_report_section("call", name, buffer.getvalue())


class _Stream:
    def __init__(self, name: str, real: TextIO, *, captures: bool) -> None:
        self._name = name
        self._real = real
        self._captures = captures

    def write(self, text: str) -> int:
        output = owner.get()
        if output and output.held and self._captures:
            return output.held[self._name].write(text)
        self._real.write(output.redactor.text(text) if output else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Logs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (output := owner.get()) and output.held:
            print(self.format(record), file=output.held["log"])


def _is_unowned(record: logging.LogRecord) -> bool:
    output = owner.get()
    return not (output and output.held)


@contextmanager
def routed(config: pytest.Config) -> Iterator[None]:
    """Hold this wherever pytest's loop may turn, which is also during any async fixture."""
    with ExitStack() as undo:
        for name in ("stdout", "stderr"):
            real = getattr(sys, name)
            stream = _Stream(name, real, captures=config.getoption("capture") != "no")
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
        yield


def _restore(name: str, stream: _Stream, real: TextIO) -> None:
    # A fixture such as capsys, or the debugger, may have put its own stream there since.
    if getattr(sys, name) is stream:
        setattr(sys, name, real)
