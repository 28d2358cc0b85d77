"""Ctrl-C and SIGTERM. The first signal ends the run cleanly, and a second ends it at once."""

from __future__ import annotations

import asyncio
import os
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest

from pytest_reeval.sandbox.docker import health

eval_loop = pytest.StashKey[asyncio.AbstractEventLoop]()


class SignalHandler:
    def __init__(self, config: pytest.Config, *, handles_sigterm: bool = True) -> None:
        self.received: int | None = None
        self._config = config
        config.add_cleanup(health.interrupted.clear)
        # A worker may be signalled twice for one Ctrl-C: by the terminal, and by its controller.
        self._is_worker = hasattr(config, "workerinput")
        self._is_installed = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if handles_sigterm else (signal.SIGINT,)
        for number in numbers if self._is_installed else ():
            previous = signal.signal(number, self._handle)
            restore = partial(signal.signal, number, previous or signal.SIG_DFL)
            config.add_cleanup(restore)  # type: ignore[arg-type]

    def interrupt(self) -> None:
        """Interrupt the run as Ctrl-C does. Any thread may call this."""
        if self.received:
            return
        if self._is_installed:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif loop := self._config.stash.get(eval_loop, None):
            # A socket server may run pytest on a thread that no signal reaches.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._handle, signal.SIGINT, None)

    def _handle(self, number: int, frame: object) -> None:
        if not self.received:
            self.received = number
            health.interrupted.set()
            raise KeyboardInterrupt(signal.Signals(number).name)
        if not self._is_worker:
            # Each sandbox ends itself when its channel closes.
            os._exit(128 + number)
