"""The private parts of pytest's output: capture, logging, --debug, --pastebin and JUnit."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

import pytest

Mask = Callable[[str], str]

SUBTEST_FIELD = "_subtest.context"
"""The field of a serialized report that has a subtest's message and arguments."""


@contextmanager
def capturing(config: pytest.Config) -> Iterator[None]:
    """Capture output between two phases, as pytest does in one. The next phase gets the text."""
    with ExitStack() as undo:
        if capture := config.pluginmanager.get_plugin("capturemanager"):
            capture.resume_global_capture()
            undo.callback(capture.suspend_global_capture)
        yield


def saved_descriptors(config: pytest.Config, descriptor: int) -> list[int]:
    """Return the copy of a descriptor that pytest restores when capture is suspended, if any."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    captures = getattr(manager, "_global_capturing", None)
    capture = getattr(captures, "out" if descriptor == 1 else "err", None)
    return [capture.targetfd_save] if capture and hasattr(capture, "targetfd_save") else []


def fix_terminal_width(config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
    """Keep pytest from asking a descriptor for its width once that has been redirected."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        writer = config.get_terminal_writer()
        patch.setattr(writer, "fullwidth", writer.fullwidth)


def redirect_logs(
    config: pytest.Config,
    handler: logging.Handler,
    mask: Mask,
    wrap_emit: Callable[[Any], object],
    undo: ExitStack,
) -> None:
    """Give `handler` the log records that it accepts, in place of pytest's log capture.

    Live logs and the log file still get every record, through the `emit` that `wrap_emit` returns.
    """
    if not (plugin := config.pluginmanager.get_plugin("logging-plugin")):
        return
    root, patch = logging.getLogger(), undo.enter_context(pytest.MonkeyPatch.context())
    handler.setLevel(plugin.log_level or 0)
    handler.setFormatter(plugin.formatter)
    root.addHandler(handler)
    undo.callback(root.removeHandler, handler)
    if plugin.log_level is not None and plugin.log_level < root.level:
        undo.callback(root.setLevel, root.level)
        root.setLevel(plugin.log_level)
    for own in (plugin.report_handler, plugin.caplog_handler):
        patch.setattr(own, "filters", [*own.filters, lambda record: not handler.filter(record)])
    _mask_handler(plugin.log_cli_handler, mask, patch)
    for live in (plugin.log_cli_handler, plugin.log_file_handler):
        patch.setitem(vars(live), "emit", wrap_emit(live.emit))


def mask_log_files(config: pytest.Config, mask: Mask, patch: pytest.MonkeyPatch) -> None:
    """Mask --log-file and --debug. The latter has every hook's arguments, such as raw reports."""
    tracer = config.trace.root
    if writer := tracer._writer:
        mask("")  # The first use imports codecs, and pytest would trace that import.
        if config.option.debug:
            _mask_file(writer.__self__, config.invocation_params.dir, mask)  # type: ignore[attr-defined]
        patch.setattr(tracer, "_writer", _masking(writer, mask))
    if plugin := config.pluginmanager.get_plugin("logging-plugin"):
        _mask_handler(plugin.log_file_handler, mask, patch)


def mask_junit(mask: Mask, patch: pytest.MonkeyPatch) -> None:
    """Mask what `record_testsuite_property` and `record_xml_attribute` write outside reports."""
    if junit := sys.modules.get("_pytest.junitxml"):
        escape = junit.bin_xml_escape
        patch.setattr(junit, "bin_xml_escape", lambda value: escape(mask(str(value))))


def mask_terminal(config: pytest.Config, mask: Mask, patch: pytest.MonkeyPatch) -> None:
    """Mask the terminal's text before --pastebin=all copies it, which the streams never see."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        writer = config.get_terminal_writer()
        patch.setattr(writer, "write", _masking(writer.write, mask))


def _mask_handler(handler: Any, mask: Mask, patch: pytest.MonkeyPatch) -> None:
    format = handler.format
    patch.setitem(vars(handler), "format", lambda record: mask(format(record)))


def _mask_file(file: TextIO, folder: Path, mask: Mask) -> None:
    file.flush()
    masked = mask((folder / file.name).read_text(encoding="utf-8", errors="replace"))
    file.seek(0)
    file.write(masked)
    file.truncate()


def _masking(write: Callable[..., object], mask: Mask) -> Callable[..., object]:
    return lambda text, **markup: write(mask(text), **markup)
