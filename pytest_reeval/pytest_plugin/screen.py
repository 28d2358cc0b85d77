"""One of the streams that reach the user, with no secret in what goes through it."""

from __future__ import annotations

import os
import selectors
import threading
from contextlib import suppress
from typing import TextIO

from pytest_reeval.results.redaction import Redactor

PIPE_SIZE = 2**16


class Screen:
    def __init__(self, stream: TextIO, descriptor: int, redactor: Redactor) -> None:
        self.stream = stream
        self._write = stream.write
        self._redactor = redactor
        self._descriptor = descriptor
        self._file = os.fstat(descriptor)
        self._pid = os.getpid()
        self._pipe: tuple[int, int] | None = None
        self._unfinished = bytearray()
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        self.catch_up()
        self._write(self._redactor.text(text))
        return len(text)

    def pipe_for_child(self) -> int | None:
        """None while something captures the descriptor that a child would inherit."""
        if not os.path.samestat(os.fstat(self._descriptor), self._file):
            return None
        with self._lock:
            if not self._pipe:
                self._pipe = reader, _ = os.pipe()
                os.set_blocking(reader, False)
                threading.Thread(target=self._follow, args=[reader], daemon=True).start()
            return self._pipe[1]

    def catch_up(self, *, whole_lines: bool = True) -> None:
        """Show what children have written. Half a line waits, as it may end in half a secret."""
        if not self._pipe or os.getpid() != self._pid:
            return
        with self._lock:
            new = b""
            with suppress(BlockingIOError):
                new = os.read(self._pipe[0], PIPE_SIZE) if self._pipe else b""
            end = max(new.rfind(b"\n"), new.rfind(b"\r")) + 1 if whole_lines else len(new)
            if end or not whole_lines:
                text = (self._unfinished + new[:end]).decode(errors="replace")
                self._unfinished.clear()
                self._write(self._redactor.text(text))
                self.stream.flush()
            self._unfinished += new[end:]

    def close(self) -> None:
        with self._lock:
            self.catch_up(whole_lines=False)
            if pipe := self._pipe:
                self._pipe = None
                os.close(pipe[1])

    def _follow(self, reader: int) -> None:
        """Until the pipe's last writer is gone, or writes after the run."""
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while selector.select() and self._pipe:
                self.catch_up()
        os.close(reader)
