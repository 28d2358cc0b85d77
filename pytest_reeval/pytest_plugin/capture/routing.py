"""Giving each attempt its own output, logs and warnings, and masking what goes to the terminal.

pytest captures for the whole process, one test at a time. So while evals are running, everything
that can print is made to ask whose it is: streams, loggers, threads and child processes.
"""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar

import pytest

from pytest_reeval.attempt.watchdog import watched
from pytest_reeval.pytest_plugin.capture.output import STREAMS, AttemptOutput
from pytest_reeval.pytest_plugin.capture.redacting_stream import RedactingStream
from pytest_reeval.pytest_plugin.compat import pytest_files
from pytest_reeval.pytest_plugin.compat.pytest_internals import between_phases, saved_descriptors
from pytest_reeval.results.redaction import Redactor

__tracebackhide__ = True

T = TypeVar("T")

_SYSTEM = os.system
_CURRENT_TEST = "PYTEST_CURRENT_TEST"

_owner: ContextVar[AttemptOutput | None] = ContextVar("output", default=None)


@contextmanager
def owned_by(output: AttemptOutput | None) -> Iterator[None]:
    token = _owner.set(output)
    try:
        yield
    finally:
        _owner.reset(token)


def _current() -> AttemptOutput | None:
    output = _owner.get()
    return output if output and output.is_open else None


@contextmanager
def current_test_set(item: pytest.Item) -> Iterator[None]:
    """The variable exists while bodies run, so that it is in their copies of the environment."""
    os.environ[_CURRENT_TEST] = f"{item.nodeid} (call)".replace("\0", "(null)")
    try:
        yield
    finally:
        os.environ.pop(_CURRENT_TEST, None)


def _current_test() -> str | None:
    return output.current_test if (output := _current()) else None


class Routing:
    def __init__(self, config: pytest.Config, redactor: Redactor) -> None:
        self._config = config
        self._redactor = redactor
        self._captures = config.getoption("capture") != "no"
        self._undo: ExitStack | None = None
        self._descriptors = ExitStack()
        self._screens = {
            name: RedactingStream(getattr(sys, name), descriptor, redactor)
            for descriptor, name in enumerate(STREAMS, 1)
        }
        for screen in self._screens.values():
            config.add_cleanup(screen.close)
        config.add_cleanup(self.stop)

    def start(self) -> None:
        """At the start of every item's turn, for which pytest sets up its warnings anew."""
        if self._config.pluginmanager.has_plugin("warnings"):
            warnings.showwarning = partial(_show_warning, warnings.showwarning)
        if not self._undo:
            self._undo = undo = ExitStack()
            patch = undo.enter_context(pytest.MonkeyPatch.context())
            self._route_streams(patch)
            self._route_logs(patch, undo)
            self._route_children(patch, undo)
            _route_threads(patch)
            _route_current_test(patch)
            self._route_descriptors(patch)
            pytest_files.mask_junit(self._redactor.text, patch)
            if self._config.getoption("pastebin", None):
                pytest_files.mask_terminal(self._config, self._redactor.text, patch)

    def stop(self) -> None:
        if self._undo:
            self.release_the_terminal()
            self._undo.close()
            self._undo = None
            for screen in self._screens.values():
                screen.catch_up(whole_lines=False)

    def release_the_terminal(self) -> None:
        """A debugger needs the real one, to edit its lines."""
        self._descriptors.close()

    def _route_descriptors(self, patch: pytest.MonkeyPatch) -> None:
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            # It would ask the descriptor for the terminal's width.
            writer = self._config.get_terminal_writer()
            patch.setattr(writer, "fullwidth", writer.fullwidth)
        for descriptor, screen in enumerate(self._screens.values(), 1):
            copies = saved_descriptors(self._config, descriptor)
            self._descriptors.enter_context(screen.redirected(copies))

    def _route_streams(self, patch: pytest.MonkeyPatch) -> None:
        """The streams stay in place, as pytest swaps its own in and out while threads write."""
        with between_phases(self._config):
            captured = {name: getattr(sys, name) for name in STREAMS}
        for name, screen in self._screens.items():
            if (stream := captured[name]) is not screen.stream:
                patch.setitem(vars(stream), "write", partial(_write, name, stream.write))
            patch.setitem(vars(screen.stream), "write", partial(self._write_to_screen, name))
            if buffer := getattr(screen.stream, "buffer", None):
                patch.setitem(vars(buffer), "write", partial(self._write_bytes, buffer.write))

    def _write_bytes(self, write: Callable[[bytes], int], data: bytes) -> int:
        write(self._redactor.data(bytes(data)))
        return len(data)

    def _write_to_screen(self, name: str, text: str) -> int:
        screen = self._screens[name]
        # The main thread gets here on purpose, as for a debugger, and any other by bad timing.
        if self._captures and threading.current_thread() is not threading.main_thread():
            return _write(name, screen.write, text)
        return screen.write(text)

    def _route_logs(self, patch: pytest.MonkeyPatch, undo: ExitStack) -> None:
        if not (plugin := self._config.pluginmanager.get_plugin("logging-plugin")):
            return
        root, handler = logging.getLogger(), _Logs(plugin.log_level or 0)
        handler.setFormatter(plugin.formatter)
        root.addHandler(handler)
        undo.callback(root.removeHandler, handler)
        if plugin.log_level is not None and plugin.log_level < root.level:
            undo.callback(root.setLevel, root.level)
            root.setLevel(plugin.log_level)
        for others in (plugin.report_handler, plugin.caplog_handler):
            patch.setattr(others, "filters", [*others.filters, lambda record: not _current()])
        pytest_files.mask_handler(plugin.log_cli_handler, self._redactor.text, patch)
        for live in (plugin.log_cli_handler, plugin.log_file_handler):
            patch.setitem(vars(live), "emit", partial(_call_for, None, live.emit))

    def _route_children(self, patch: pytest.MonkeyPatch, undo: ExitStack) -> None:
        popen = subprocess.Popen.__init__

        @wraps(popen)
        def start(process: Any, *args: Any, **options: Any) -> None:
            # Given by position, they are the fifth and sixth arguments.
            for name in STREAMS if len(args) < 5 else ():
                if options.get(name) in (None, sys.stdout, sys.stderr):
                    options[name] = self._descriptor_for(name) or options.get(name)
            if len(args) < 5 and options.get("env") is None and (test := _current_test()):
                options["env"] = {**os.environ, _CURRENT_TEST: test}
            popen(process, *args, **options)

        patch.setattr(subprocess.Popen, "__init__", start)
        _replace_system(_SYSTEM, _system)
        undo.callback(_replace_system, _system, _SYSTEM)

    def _descriptor_for(self, name: str) -> int | None:
        if self._captures and (output := _current()):
            return output.spools[name].descriptor()
        return self._screens[name].pipe_for_child()


def _write(name: str, otherwise: Callable[[str], int], text: str) -> int:
    output = _current()
    return output.write(name, text) if output else otherwise(text)


def _system(command: str) -> int:
    code = subprocess.call(command, shell=True, close_fds=False)
    return code << 8 if code >= 0 else -code


def _replace_system(old: object, new: Any) -> None:
    """A mock that a fixture has put there stays."""
    if os.system is old:
        os.system = new


def _show_warning(otherwise: Callable[..., None], *details: Any) -> None:
    if not (output := _current()):
        return otherwise(*details)
    output.warn(warnings.WarningMessage(*details))
    # This changes no filter, but makes Python forget the warning, which another attempt may give.
    return warnings.simplefilter("default", append=True)


def _route_threads(patch: pytest.MonkeyPatch) -> None:
    """A thread belongs to whoever starts it, and a pool's job to whoever submits it."""
    start_thread, submit_job = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if output := _current():
            run = thread.run

            def run_owned() -> None:
                _owner.set(output)  # For good, since the excepthook comes after `run`.
                run()

            thread.run = run_owned  # type: ignore[method-assign]
        start_thread(thread)

    def submit(pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> object:
        return submit_job(pool, _call_for, _current(), watched(partial(job, *args, **kwargs)))

    patch.setattr(threading.Thread, "start", start)
    patch.setattr(ThreadPoolExecutor, "submit", submit)
    for module, name in ((threading, "excepthook"), (sys, "unraisablehook")):
        patch.setattr(module, name, partial(_hold_error, getattr(module, name)))


def _route_current_test(patch: pytest.MonkeyPatch) -> None:
    read = type(os.environ).__getitem__

    def read_own(environ: Any, name: str) -> object:
        return (name == _CURRENT_TEST and _current_test()) or read(environ, name)

    patch.setattr(type(os.environ), "__getitem__", read_own)


def _call_for(output: AttemptOutput | None, function: Callable[..., T], *args: object) -> T:
    with owned_by(output):
        return function(*args)


def _hold_error(hook: Callable[[Any], object], details: object) -> None:
    if output := _current():
        output.hold_error(partial(hook, details))
    else:
        hook(details)


class _Logs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if output := _current():
            output.write("log", f"{self.format(record)}\n")
