"""One of the streams that reach the user, with no secret in what goes through it."""

from __future__ import annotations

import io
import os
import selectors
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO

from pytest_reeval.pytest_plugin.capture.output import CaptureFile
from pytest_reeval.results.redaction import Redactor

PIPE_SIZE = 2**16

POLL = 0.05
"""Seconds between two looks at what has been written straight to the descriptor."""


class RedactingStream:
    """Children write to a pipe, which stays whole if they open /dev/stdout anew. This process
    writes to a file, since C code that filled a pipe would keep Python from ever emptying it."""

    def __init__(self, stream: TextIO, descriptor: int, redactor: Redactor) -> None:
        self.stream = stream
        self._write: Callable[[str], object] = stream.write
        self._redactor = redactor
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._terminal = open(  # noqa: SIM115
            os.dup(descriptor), "w", encoding=stream.encoding, errors="backslashreplace", newline=""
        )
        with suppress(OSError, ValueError, AttributeError):
            if stream.fileno() == descriptor:
                self._write = self._write_to_terminal
        self._from_children, self._from_here = io.StringIO(), io.StringIO()
        self._children = CaptureFile(self._from_children)
        self._spool = CaptureFile(self._from_here)
        self._pipe: tuple[int, int] | None = None
        self._closed = threading.Event()

    def write(self, text: str) -> int:
        self.stream.flush()
        self.catch_up()
        self._write(self._redactor.text(text))
        return len(text)

    @contextmanager
    def redirected(self, copies: Iterable[int]) -> Iterator[None]:
        """Mask what is written to the descriptor, and to the `copies` that pytest puts back."""
        self.stream.flush()
        with ExitStack() as undo:
            for each in filter(self._reaches_the_user, (self._descriptor, *copies)):
                is_inherited = os.get_inheritable(each)
                os.dup2(self._spool.descriptor(), each, is_inherited)
                undo.callback(self._put_back, each, is_inherited)
            is_over = threading.Event()
            threading.Thread(target=self._poll, args=[is_over], daemon=True).start()
            undo.callback(is_over.set)
            yield
            self.stream.flush()

    def pipe_for_child(self) -> int | None:
        """None while something captures the descriptor that a child would inherit."""
        if not self._reaches_the_user(self._descriptor):
            return None
        with self._lock:
            if not self._pipe:
                self._pipe = reader, _ = os.pipe()
                os.set_blocking(reader, False)
                threading.Thread(target=self._follow, args=[reader], daemon=True).start()
            return self._pipe[1]

    def catch_up(self, *, whole_lines: bool = True) -> None:
        """Show what has been written. Half a line waits, as it may end in half a secret."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed.is_set():
                return
            self._spool.pass_on()
            with suppress(BlockingIOError):
                self._children.add(os.read(self._pipe[0], PIPE_SIZE) if self._pipe else b"")
            for held in (self._from_here, self._from_children):
                text = held.getvalue()
                end = max(text.rfind("\n"), text.rfind("\r")) + 1 if whole_lines else len(text)
                if end:
                    held.seek(0)
                    held.truncate()
                    held.write(text[end:])
                    self._write(self._redactor.text(text[:end]))

    def close(self) -> None:
        with self._lock:
            self.catch_up(whole_lines=False)
            self._closed.set()
            self._spool.close()
            with suppress(OSError):
                self._terminal.close()
            if self._pipe:
                os.close(self._pipe[1])

    def _write_to_terminal(self, text: str) -> None:
        self._terminal.write(text)
        self._terminal.flush()

    def _reaches_the_user(self, descriptor: int) -> bool:
        ours = self._terminal.fileno(), self._spool.descriptor()
        return any(os.path.sameopenfile(descriptor, each) for each in ours)

    def _put_back(self, descriptor: int, is_inherited: bool) -> None:
        if self._reaches_the_user(descriptor):
            os.dup2(self._terminal.fileno(), descriptor, is_inherited)

    def _poll(self, is_over: threading.Event) -> None:
        """It ends before ordinary tests, which may have mocked what it calls."""
        while not is_over.wait(POLL):
            self.catch_up()

    def _follow(self, reader: int) -> None:
        """Until the pipe's last writer is gone, or writes after the run."""
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while selector.select() and not self._closed.is_set():
                self.catch_up()
        os.close(reader)
