"""Noticing that the connection to another machine has fallen silent without closing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_reeval.pytest_plugin.compat.execnet_io import watch_connection

BEAT = "beat"
BEAT_SECONDS = 5.0

MAX_MISSED_BEATS = 24
"""Beats are counted and not timed, because this machine may have been asleep."""


class Heartbeat:
    """Sends beats on a channel, and calls `on_silence` once nothing has arrived for too long."""

    def __init__(self, channel: Any, on_silence: Callable[[], None]) -> None:
        self._missed = 0
        self._closed = threading.Event()
        watch_connection(channel.gateway, self._reset)
        # Sending has a thread of its own, because it blocks once the other side stops reading.
        for job, arg in ((self._beat, channel), (self._listen, on_silence)):
            threading.Thread(target=job, args=[arg], name="reeval-heartbeat", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _reset(self) -> None:
        self._missed = 0

    def _beat(self, channel: Any) -> None:
        with suppress(OSError):
            channel.send(BEAT)
            while not self._closed.wait(BEAT_SECONDS):
                channel.send(BEAT)

    def _listen(self, on_silence: Callable[[], None]) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            self._missed += 1
            if self._missed > MAX_MISSED_BEATS:
                self.close()
                on_silence()
