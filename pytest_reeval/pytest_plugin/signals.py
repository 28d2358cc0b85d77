"""Ctrl-C and SIGTERM: the first one ends the run in good order, and a second one at once."""

from __future__ import annotations

import os
import signal
import threading
from functools import partial

import pytest


class Signals:
    def __init__(self, config: pytest.Config) -> None:
        self.received: int | None = None
        # A worker may be told twice: by the terminal, and by its controller.
        self._is_worker = hasattr(config, "workerinput")
        self._is_installed = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if self._is_installed else ():
            previous = signal.signal(number, self._handle)
            config.add_cleanup(partial(_restore, number, previous or signal.SIG_DFL))

    def interrupt(self) -> None:
        """From any thread, act as Ctrl-C does."""
        if self._is_installed and not self.received:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _handle(self, number: int, frame: object) -> None:
        if not self.received:
            self.received = number
            raise KeyboardInterrupt(signal.Signals(number).name)
        if not self._is_worker:
            # Each sandbox ends itself when its channel closes.
            os._exit(128 + number)


def _restore(number: int, handler: signal._HANDLER) -> None:
    signal.signal(number, handler)
