"""What is kept for one attempt's own report while it runs beside others."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import IO

import pytest

STREAMS = ("stdout", "stderr")


class Spool:
    """A file for child processes to write to. Unlike a pipe, it never blocks or kills one."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._file: IO[bytes] | None = None
        self._offset = 0
        self._unfinished = bytearray()
        self._lock = threading.RLock()

    def fileno(self) -> int:
        with self._lock:
            self._file = self._file or tempfile.TemporaryFile("a+b")  # noqa: SIM115
            return self._file.fileno()

    def pass_on(self, *, whole_lines: bool = True) -> None:
        """Write what is new. Half a line waits, since it may end in half a secret."""
        with self._lock:
            if not self._file:
                return
            size = os.fstat(self._file.fileno()).st_size
            if size < self._offset:  # A child that opens /dev/stdout truncates it.
                self._offset = 0
            new = os.pread(self._file.fileno(), size - self._offset, self._offset)
            self._offset += len(new)
            end = max(new.rfind(b"\n"), new.rfind(b"\r")) + 1 if whole_lines else len(new)
            if end or not whole_lines:
                self._write((self._unfinished + new[:end]).decode(errors="replace"))
                self._unfinished.clear()
            self._unfinished += new[end:]

    def close(self) -> None:
        with self._lock:
            self.pass_on(whole_lines=False)
            if self._file:
                self._file.close()
            self._file, self._offset = None, 0


class Output:
    def __init__(self) -> None:
        self.is_open = True
        self._held = {name: io.StringIO() for name in (*STREAMS, "log")}
        self.spools = {name: Spool(self._held[name].write) for name in STREAMS}
        self._warnings: dict[str, warnings.WarningMessage] = {}
        self._stray_errors: list[Callable[[], object]] | None = []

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
            spool.pass_on(whole_lines=False)
        for name, buffer in self._held.items():
            item.add_report_section(when, name, buffer.getvalue())
            buffer.seek(0)
            buffer.truncate()
        while self._warnings:
            warning = self._warnings.pop(next(iter(self._warnings)))
            arguments = {"warning_message": warning, "nodeid": item.nodeid, "when": "runtest"}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments | {"location": None})

    def close(self) -> None:
        self.is_open = False
        for spool in self.spools.values():
            spool.close()
