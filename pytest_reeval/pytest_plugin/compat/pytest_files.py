"""Masking what pytest writes apart from its reports: --debug, --log-file, --pastebin and JUnit."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import pytest

Mask = Callable[[str], str]


def mask_logs(config: pytest.Config, mask: Mask, patch: pytest.MonkeyPatch) -> None:
    """The --debug file has every hook's arguments: a module's globals, and unmasked reports."""
    tracer = config.trace.root
    if writer := tracer._writer:
        mask("")  # The first use imports codecs, and an import is traced too.
        if config.option.debug:
            _mask_so_far(writer.__self__, config.invocation_params.dir, mask)  # type: ignore[attr-defined]
        patch.setattr(tracer, "_writer", _masking(writer, mask))
    if plugin := config.pluginmanager.get_plugin("logging-plugin"):
        mask_handler(plugin.log_file_handler, mask, patch)


def mask_handler(handler: Any, mask: Mask, patch: pytest.MonkeyPatch) -> None:
    patch.setattr(handler, "formatter", _Masking(handler.formatter, mask))


def mask_junit(mask: Mask, patch: pytest.MonkeyPatch) -> None:
    """`record_testsuite_property` and `record_xml_attribute` put nothing on a report."""
    if junit := sys.modules.get("_pytest.junitxml"):
        escape = junit.bin_xml_escape
        patch.setattr(junit, "bin_xml_escape", lambda value: escape(mask(str(value))))


def mask_terminal(config: pytest.Config, mask: Mask, patch: pytest.MonkeyPatch) -> None:
    """In front of the copy that --pastebin=all takes, which the streams never see."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        writer = config.get_terminal_writer()
        patch.setattr(writer, "write", _masking(writer.write, mask))


def _mask_so_far(file: TextIO, folder: Path, mask: Mask) -> None:
    file.flush()
    masked = mask((folder / file.name).read_text(encoding="utf-8", errors="replace"))
    file.seek(0)
    file.write(masked)
    file.truncate()


def _masking(write: Callable[..., object], mask: Mask) -> Callable[..., object]:
    return lambda text, **markup: write(mask(text), **markup)


class _Masking(logging.Formatter):
    def __init__(self, formatter: logging.Formatter, mask: Mask) -> None:
        self._formatter = formatter
        self._mask = mask

    def format(self, record: logging.LogRecord) -> str:
        return self._mask(self._formatter.format(record))
