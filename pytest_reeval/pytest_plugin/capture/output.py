"""The output, logs and warnings of one attempt, kept for its report while others run too."""

from __future__ import annotations

import codecs
import ctypes
import functools
import io
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import IO

import pytest

STREAMS = ("stdout", "stderr")


def flush_c_streams() -> None:
    """Flush C's printf now. It would otherwise write at exit, when nothing masks secrets."""
    _c_library().fflush(None)


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class CaptureFile:
    """A file for child processes to write to. Unlike a pipe, it needs no thread to empty it."""

    def __init__(self, sink: io.StringIO) -> None:
        self._sink = sink
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._file: IO[bytes] | None = None
        self._offset = 0
        self._lock = threading.RLock()

    def descriptor(self) -> int:
        import fcntl  # Windows has no fcntl, and must be able to import this module.

        with self._lock:
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
            return self._file.fileno()

    def drain(self) -> None:
        """Copy to the sink what has been written since the last call."""
        with self._lock:
            if not self._file:
                return
            size = os.fstat(self._file.fileno()).st_size
            if size < self._offset:  # A child that opens /dev/stdout truncates it.
                self._offset = 0
            new = os.pread(self._file.fileno(), size - self._offset, self._offset)
            self._offset += len(new)
            self.add(new)

    def add(self, data: bytes) -> None:
        self._sink.write(self._decoder.decode(data))

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None


class AttemptOutput:
    def __init__(self) -> None:
        self.current_test: str | None = None
        """The value of PYTEST_CURRENT_TEST for the body, which runs outside the call phase."""

        self._pid: int | None = os.getpid()
        self._buffers = {name: io.StringIO() for name in (*STREAMS, "log")}
        self.files = {name: CaptureFile(self._buffers[name]) for name in STREAMS}
        self._warnings: dict[str, warnings.WarningMessage] = {}
        self._held_errors: list[Callable[[], object]] | None = []

    @property
    def is_open(self) -> bool:
        """False once closed, and in a forked child, whose copy nobody would read."""
        return self._pid == os.getpid()

    def write(self, name: str, text: str) -> int:
        if file := self.files.get(name):
            file.drain()
        return self._buffers[name].write(text)

    def warn(self, warning: warnings.WarningMessage) -> None:
        self._warnings.setdefault(str(warning), warning)

    def hold_error(self, report: Callable[[], object]) -> None:
        """Keep an uncaught error, such as a thread's, until this attempt's own next phase.

        pytest would put the error on whichever phase comes next, which may be another attempt's.
        """
        if self._held_errors is None:
            report()
        else:
            self._held_errors.append(report)

    def release_errors(self) -> None:
        """Pass the errors that were held to pytest, as the next phase is this attempt's own."""
        held, self._held_errors = self._held_errors, None
        for report in held or ():
            report()

    def add_to(self, item: pytest.Item, when: str) -> None:
        """Add to the item's report what has been captured since the last phase."""
        for file in self.files.values():
            file.drain()
        for name, buffer in self._buffers.items():
            item.add_report_section(when, name, buffer.getvalue())
            buffer.seek(0)
            buffer.truncate()
        while self._warnings:
            warning = self._warnings.pop(next(iter(self._warnings)))
            arguments = {"warning_message": warning, "nodeid": item.nodeid, "when": "runtest"}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments | {"location": None})

    def close(self) -> None:
        self._pid = None
        for file in self.files.values():
            file.close()
