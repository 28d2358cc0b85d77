"""Stopping an eval's body that blocks, as on a pattern that backtracks or in an endless loop.

asyncio cancels a task only where it awaits, so a signal's handler raises the cancellation. While
`re` is at work no other thread runs, except during such a handler. So a timer sends the signal too,
which lets the engine keep its clocks and serve the other agents.
"""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import CO_COROUTINE
from types import FrameType
from typing import Any, TypeVar

from pytest_reeval.attempt.calls import Calls
from pytest_reeval.sandbox.docker import health

__tracebackhide__ = True

T = TypeVar("T")

TICK = 0.01
"""Seconds of processor time. SIGALRM, which counts real time, is left to pytest-timeout."""

PAUSE = 0.002
"""Seconds that a body which keeps the processor busy leaves to other threads, at each tick."""

_PACKAGE = __name__.partition(".")[0]

_current: ContextVar[Callable[[], Watchdog | None]] = ContextVar("watchdog", default=lambda: None)
"""Set for a body and the tasks that it starts. A signal's handler sees that of the running task."""


class Watchdog:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._body: asyncio.Task[Any] | None = None
        self._thread = threading.current_thread()
        self._pool_threads: set[int] = set()
        self._lock = threading.Lock()
        self._was_seen = False
        self._interrupted_at = 0.0
        self._processor_seconds = 0.0
        self._to_raise: type[BaseException] | None = None
        self._times_raised = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the body, in its task."""
        _current.set(weakref.ref(self))
        trace = sys.gettrace()
        with _timer.running():
            self._body = asyncio.current_task()
            try:
                yield
            except (asyncio.CancelledError, KeyboardInterrupt, TimeoutError):
                self._cancel_jobs()
                raise
            finally:
                self._body = None
                if self._times_raised > 1:
                    sys.settrace(trace)

    def is_blocking(self) -> bool:
        """Whether it is this body that keeps pytest's loop from answering. For the engine."""
        if not (body := self._body):
            return False
        was_seen, self._was_seen = self._was_seen, False
        # A body that goes on for a second after Ctrl-C or SIGTERM has swallowed the interrupt.
        if was_seen and health.hurry.is_set():
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if time.monotonic() > self._interrupted_at + 1:
                self._to_raise = asyncio.CancelledError if body.cancelling() else KeyboardInterrupt
        _timer.send()
        return was_seen or asyncio.current_task(body.get_loop()) is body

    def cancel(self) -> None:
        """Cancel the body wherever it is. For the engine."""
        if not (body := self._body):
            return
        self._to_raise = asyncio.CancelledError
        body.get_loop().call_soon_threadsafe(self._cancel_where_it_awaits)
        if _timer.is_installed:
            _timer.send()
        elif asyncio.current_task(body.get_loop()) is body:
            _raise_in(self._thread.ident or 0, asyncio.CancelledError)

    def _cancel_where_it_awaits(self) -> None:
        self._to_raise = None
        if self._body:
            self._body.cancel()

    def _on_signal(self, frame: FrameType | None, processor_seconds: float) -> None:
        """The main thread was in this body's code when the signal came."""
        frames = _up_to_a_coroutine(frame)
        if not self._body or not frames:
            return
        calls, self._was_seen = self._calls, True
        # Some searches heed a signal only every few seconds. To the engine that is a suspension,
        # in which no clock runs.
        self._processor_seconds += 0 if calls.clock.is_paused else processor_seconds
        if self._processor_seconds > calls.clock.limit and not calls.timeout:
            calls.io_loop.loop.call_soon_threadsafe(calls.expire)
            self._to_raise = asyncio.CancelledError
        if kind := self._to_raise:
            self._to_raise = None
            self._times_raised += 1
            if self._times_raised > 1:
                _raise_again_if_caught(frames, kind)
            raise kind
        if self._processor_seconds > 10 * TICK:
            time.sleep(PAUSE)

    def _run_job(self, job: Callable[[], T]) -> T:
        thread = threading.get_ident()
        try:
            self._pool_threads.add(thread)
            return job()
        finally:
            with self._lock:
                if thread not in self._pool_threads:
                    _raise_in(thread, None)  # It came too late, and must not end the pool's thread.
                self._pool_threads.discard(thread)

    def _cancel_jobs(self) -> None:
        """Python waits for a pool's threads before it exits."""
        with self._lock:
            while self._pool_threads:
                _raise_in(self._pool_threads.pop(), asyncio.CancelledError)


def watched(job: Callable[[], T]) -> Callable[[], T]:
    """A job for a thread pool. If a body submits it, it is cancelled with that body."""
    watchdog = _current.get()()
    # The engine's tasks inherit the context of the body that calls them.
    if watchdog and watchdog._thread is threading.current_thread():
        return partial(watchdog._run_job, job)
    return job


def install() -> Callable[[], None]:
    """Take over the signal, if this is the main thread. Gives a function that undoes it."""
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    previous = signal.signal(signal.SIGVTALRM, _timer.handle)
    _timer.is_installed = True

    def undo() -> None:
        _timer.is_installed = False
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)
        # If the last `exec` of a string was interrupted, Python would exit by SIGINT.
        exec("")

    return undo


class _Timer:
    """It runs only while a body does, so that no ordinary test gets the signal."""

    def __init__(self) -> None:
        self.is_installed = False
        self._bodies = 0
        self._handled_at = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def send(self) -> None:
        """A body that sleeps or waits uses no processor time, and so gets no tick."""
        if self.is_installed:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def handle(self, number: int, frame: FrameType | None) -> None:
        before, self._handled_at = self._handled_at, time.thread_time()
        if watchdog := _current.get()():
            watchdog._on_signal(frame, self._handled_at - before)

    def _count(self, bodies: int) -> None:
        was_idle, self._bodies = not self._bodies, self._bodies + bodies
        if self.is_installed and (was_idle or not self._bodies):
            self._handled_at, interval = time.thread_time(), TICK if self._bodies else 0
            signal.setitimer(signal.ITIMER_VIRTUAL, interval, interval)


_timer = _Timer()


def _up_to_a_coroutine(frame: FrameType | None) -> list[FrameType]:
    """Empty in the loop's own code, where an exception would lose a task, and in this module."""
    frames = []
    while frame and frame.f_globals is not globals():
        frames.append(frame)
        if frame.f_code.co_flags & CO_COROUTINE:
            return frames
        frame = frame.f_back
    return []


def _raise_again_if_caught(frames: list[FrameType], kind: type[BaseException]) -> None:
    """A loop around a bare `except:` is left only by an exception from that clause itself."""

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise kind
        return trace

    for frame in frames:
        if not str(frame.f_globals.get("__name__")).startswith(f"{_PACKAGE}."):
            frame.f_trace = trace
    sys.settrace(lambda *_: None)


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """It takes effect at that thread's next line of Python. None withdraws it."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), kind and ctypes.py_object(kind)
    )
