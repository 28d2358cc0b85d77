"""What is kept for one attempt's own report while it runs beside others."""

from __future__ import annotations

import codecs
import functools
import io
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import IO, Any

import pytest

STREAMS = ("stdout", "stderr")


def flush_c_streams() -> None:
    """C's printf would keep its text until the process ends, when nothing masks it any more."""
    _c_library().fflush(None)


@functools.cache
def _c_library() -> Any:
    import ctypes

    return ctypes.CDLL(None)


class CaptureFile:
    """A file for child processes to write to, which needs no thread to empty it as a pipe would."""

    def __init__(self, sink: io.StringIO) -> None:
        self._sink = sink
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._file: IO[bytes] | None = None
        self._offset = 0
        self._lock = threading.RLock()

    def descriptor(self) -> int:
        import fcntl  # Windows imports this module too.

        with self._lock:
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
            return self._file.fileno()

    def pass_on(self) -> None:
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
        """What PYTEST_CURRENT_TEST is for its body, which runs outside the call phase."""

        self._pid: int | None = os.getpid()
        self._held = {name: io.StringIO() for name in (*STREAMS, "log")}
        self.spools = {name: CaptureFile(self._held[name]) for name in STREAMS}
        self._warnings: dict[str, warnings.WarningMessage] = {}
        self._stray_errors: list[Callable[[], object]] | None = []

    @property
    def is_open(self) -> bool:
        """Not in a forked child, whose copy nobody would read."""
        return self._pid == os.getpid()

    def write(self, name: str, text: str) -> int:
        if spool := self.spools.get(name):
            spool.pass_on()
        return self._held[name].write(text)

    def warn(self, warning: warnings.WarningMessage) -> None:
        self._warnings.setdefault(str(warning), warning)

    def hold_error(self, report: Callable[[], object]) -> None:
        """pytest puts what nothing could catch, such as a thread's error, on the next phase."""
        if self._stray_errors is None:
            report()
        else:
            self._stray_errors.append(report)

    def release_errors(self) -> None:
        """The next phase is this attempt's own."""
        held, self._stray_errors = self._stray_errors, None
        for report in held or ():
            report()

    def add_to(self, item: pytest.Item, when: str) -> None:
        """Hand over what has come since the last phase."""
        for spool in self.spools.values():
            spool.pass_on()
        for name, buffer in self._held.items():
            item.add_report_section(when, name, buffer.getvalue())
            buffer.seek(0)
            buffer.truncate()
        while self._warnings:
            warning = self._warnings.pop(next(iter(self._warnings)))
            arguments = {"warning_message": warning, "nodeid": item.nodeid, "when": "runtest"}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments | {"location": None})

    def close(self) -> None:
        self._pid = None
        for spool in self.spools.values():
            spool.close()
