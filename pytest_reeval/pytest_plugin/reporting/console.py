"""Showing progress beside pytest's own output.

A terminal gets a live view of the running attempts. A log gets the same lines after a long silence.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import pytest

from pytest_reeval.common.text import clip, dollars, printable
from pytest_reeval.pytest_plugin.capture.routing import owned_by
from pytest_reeval.run.coordinator import Coordinator
from pytest_reeval.spec.values import show_seconds

SILENCE_SECONDS = 60.0
"""How long a log may be silent before it is told what is still running."""

REFRESH_SECONDS = 0.25
MAX_ROWS = 10

_DOWN, _UP, _SAVE, _RESTORE, _ERASE = "\x1bD", "\x1bM", "\x1b7", "\x1b8", "\x1b[J"


class Console:
    def __init__(self, config: pytest.Config) -> None:
        self._has_terminal = config.pluginmanager.has_plugin("terminalreporter")
        self._config = config
        self._stream: TextIO = sys.stdout
        # A copy of the descriptor still reaches the terminal while pytest captures a test.
        with suppress(OSError, ValueError, AttributeError):
            encoding = self._stream.encoding
            self._stream = os.fdopen(os.dup(sys.stdout.fileno()), "w", 1, encoding, "replace")
            config.add_cleanup(self._stream.close)
        option = config.option
        has_terminal_to_itself = not option.usepdb and option.capture != "no"
        can_draw = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._is_live = self._has_terminal and can_draw and has_terminal_to_itself
        self._lock = threading.RLock()
        self._is_drawn = False
        self._has_broken_line = False
        self._is_paused = False
        self._last_output = time.monotonic()

    def say(self, text: str) -> None:
        """Print a line. Any thread may call this."""
        if not self._has_terminal:
            return
        with self._lock:
            self._erase()
            is_midline = self._config.get_terminal_writer().width_of_current_line
            lead = "\n" if is_midline and not self._has_broken_line else ""
            self._has_broken_line = True
            self._write(f"{lead}{printable(text)}\n")
            self._last_output = time.monotonic()

    @contextmanager
    def pytest_writing(self) -> Iterator[None]:
        """Erase the live view, and keep it away while pytest writes."""
        with self._lock:
            self._erase()
            yield
            sys.stdout.flush()
            self._has_broken_line = False
            self._last_output = time.monotonic()

    def stop_drawing(self) -> None:
        with self._lock:
            self._erase()
            self._is_paused = True

    async def watch(self, coordinator: Coordinator) -> None:
        while not self._is_paused:
            await asyncio.sleep(REFRESH_SECONDS if self._is_live else SILENCE_SECONDS / 10)
            if self._is_live:
                await asyncio.to_thread(self._draw, _status(coordinator))
            elif time.monotonic() - self._last_output >= SILENCE_SECONDS and coordinator.running:
                await asyncio.to_thread(self.say, "\n".join(_status(coordinator)))

    def _draw(self, lines: list[str]) -> None:
        """Draw the lines below the cursor, which stays where pytest left it."""
        columns = rows = 0
        with suppress(OSError):
            columns, rows = os.get_terminal_size(self._stream.fileno())
        # The terminal of a CI system or of a container may report no size.
        lines = [clip(line, (columns or 80) - 1) for line in lines[: max((rows or 24) - 2, 1)]]
        with self._lock:
            if lines and not self._is_paused:
                room = _DOWN * len(lines) + _UP * len(lines)
                text = "".join(f"\r\n{line}" for line in lines)
                self._write(f"{_ERASE}{room}{_SAVE}\x1b[?7l\x1b[2m{text}\x1b[0m\x1b[?7h{_RESTORE}")
                self._is_drawn = True
            else:
                self._erase()

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write(_ERASE)

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError), owned_by(None):
            self._stream.write(text)
            self._stream.flush()


def _status(coordinator: Coordinator) -> list[str]:
    running, now = list(coordinator.running.items()), time.monotonic()
    if not running:
        return []
    spent = coordinator.ledger.spent.usd
    total = f"{len(coordinator.ended)} of {len(coordinator.plan.attempts)} done"
    cost = f", {dollars(spent)} spent" if spent > 0 else ""
    lines = [f"reeval: {len(running)} running, {total}{cost}"]
    for id, attempt in running[:MAX_ROWS]:
        elapsed = show_seconds(max(1, round(now - attempt.since)))
        lines.append(printable(f"  {elapsed:>7}  {id.partition('::')[2]}  {attempt.step}"))
    return lines
