"""Masking the secrets in everything that is written to stdout or stderr."""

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

PIPE_BYTES = 2**16

POLL_SECONDS = 0.05
"""How often to look for text that was written straight to the descriptor."""


class RedactingStream:
    """One of the two streams that reach the user.

    Child processes write to a pipe, which is not truncated if they open /dev/stdout again. This
    process writes to a file, because C code that filled a pipe would keep Python from emptying it.
    """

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
        self._file = CaptureFile(self._from_here)
        self._pipe: tuple[int, int] | None = None
        self._closed = threading.Event()

    def write(self, text: str) -> int:
        self.stream.flush()
        self.drain()
        self._write(self._redactor.text(text))
        return len(text)

    @contextmanager
    def redirected(self, copies: Iterable[int]) -> Iterator[None]:
        """Mask what is written to the descriptor, and to the `copies` that pytest restores."""
        self.stream.flush()
        with ExitStack() as undo:
            for each in filter(self._reaches_the_user, (self._descriptor, *copies)):
                is_inherited = os.get_inheritable(each)
                os.dup2(self._file.descriptor(), each, is_inherited)
                undo.callback(self._restore, each, is_inherited)
            is_over = threading.Event()
            threading.Thread(target=self._poll, args=[is_over], daemon=True).start()
            undo.callback(is_over.set)
            yield
            self.stream.flush()

    def pipe_for_child(self) -> int | None:
        """Return a descriptor for a child, or None if the one it would inherit is captured."""
        if not self._reaches_the_user(self._descriptor):
            return None
        with self._lock:
            if not self._pipe:
                self._pipe = reader, _ = os.pipe()
                os.set_blocking(reader, False)
                threading.Thread(target=self._read_pipe, args=[reader], daemon=True).start()
            return self._pipe[1]

    def drain(self, *, whole_lines: bool = True) -> None:
        """Show what has been written. Half a line is held back, as it may end in half a secret."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed.is_set():
                return
            self._file.drain()
            with suppress(BlockingIOError):
                self._children.add(os.read(self._pipe[0], PIPE_BYTES) if self._pipe else b"")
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
            self.drain(whole_lines=False)
            self._closed.set()
            self._file.close()
            with suppress(OSError):
                self._terminal.close()
            if self._pipe:
                os.close(self._pipe[1])

    def _write_to_terminal(self, text: str) -> None:
        self._terminal.write(text)
        self._terminal.flush()

    def _reaches_the_user(self, descriptor: int) -> bool:
        ours = self._terminal.fileno(), self._file.descriptor()
        return any(os.path.sameopenfile(descriptor, each) for each in ours)

    def _restore(self, descriptor: int, is_inherited: bool) -> None:
        if self._reaches_the_user(descriptor):
            os.dup2(self._terminal.fileno(), descriptor, is_inherited)

    def _poll(self, is_over: threading.Event) -> None:
        """Drain until the evals are over, as ordinary tests may mock the functions used here."""
        while not is_over.wait(POLL_SECONDS):
            self.drain()

    def _read_pipe(self, reader: int) -> None:
        """Drain the pipe until the stream is closed and the pipe next wakes this thread."""
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while selector.select() and not self._closed.is_set():
                self.drain()
        os.close(reader)
