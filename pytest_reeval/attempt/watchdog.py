"""Stopping an eval's body that blocks, as on a pattern that backtracks or in an endless loop.

asyncio cancels a task only where it awaits, so here a signal handler raises the cancellation. While
`re` is searching, other threads run only during such a handler. A timer therefore sends the signal
regularly too, which lets the I/O loop keep its clocks and serve the other agents.
"""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from inspect import CO_COROUTINE
from types import FrameType
from typing import Any, TypeVar

from pytest_reeval.attempt.calls import Calls
from pytest_reeval.attempt.tracebacks import is_our_frame
from pytest_reeval.sandbox.docker import health

__tracebackhide__ = True

T = TypeVar("T")

TICK_SECONDS = 0.01
"""The timer's interval, in processor time. SIGALRM counts real time, but pytest-timeout uses it."""

PAUSE_SECONDS = 0.002
"""How long a body that keeps the processor busy sleeps at each tick, so that other threads run."""

_current: ContextVar[Callable[[], Watchdog | None]] = ContextVar("watchdog", default=lambda: None)
"""The watchdog of a body and of the tasks that it starts. A handler sees the running task's."""


class Watchdog:
    """Watches one eval's body, and cancels it even if it never awaits."""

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
        """Watch the current task, which is the body's, during a `with` block."""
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
        """Return whether it is this body that blocks pytest's loop. The I/O loop calls this."""
        if not (body := self._body):
            return False
        was_seen, self._was_seen = self._was_seen, False
        # A body that goes on for a second after Ctrl-C or SIGTERM has swallowed the interrupt.
        if was_seen and health.interrupted.is_set():
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if time.monotonic() > self._interrupted_at + 1:
                self._to_raise = asyncio.CancelledError if body.cancelling() else KeyboardInterrupt
        _timer.send()
        return was_seen or asyncio.current_task(body.get_loop()) is body

    def cancel(self) -> None:
        """Cancel the body, wherever it is. The I/O loop calls this."""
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
        """Handle a signal that came while the main thread ran this body's code."""
        frames = _up_to_a_coroutine(frame)
        if not self._body or not frames:
            return
        calls, self._was_seen = self._calls, True
        # Some searches check for signals only every few seconds. The I/O loop takes such a gap for
        # a suspension and stops its clocks, so the processor time is counted here as well.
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
        if self._processor_seconds > 10 * TICK_SECONDS:
            time.sleep(PAUSE_SECONDS)

    def _run_job(self, job: Callable[[], T]) -> T:
        thread = threading.get_ident()
        try:
            self._pool_threads.add(thread)
            return job()
        finally:
            # With the lock, a late cancellation is raised here, where it cannot end the thread.
            with self._lock:
                self._pool_threads.discard(thread)

    def _cancel_jobs(self) -> None:
        """Cancel the body's jobs in thread pools, since Python would wait for them at its exit."""
        with self._lock:
            while self._pool_threads:
                _raise_in(self._pool_threads.pop(), asyncio.CancelledError)


def watched(job: Callable[[], T]) -> Callable[[], T]:
    """Wrap a job for a thread pool, so that it is cancelled with the body that submits it."""
    watchdog = _current.get()()
    # The I/O loop's tasks inherit the context of the body that calls them, but are not its jobs.
    if watchdog and watchdog._thread is threading.current_thread():
        return partial(watchdog._run_job, job)
    return job


def install() -> Callable[[], None]:
    """Handle the timer's signal, if this is the main thread. Return a function that undoes it."""
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    previous = signal.signal(signal.SIGVTALRM, _timer.handle)
    _timer.is_installed = True

    def undo() -> None:
        _timer.is_installed = False
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)
        # Python exits by SIGINT if its last `exec` of a string was interrupted, so run another.
        exec("")

    return undo


class _Timer:
    """The timer that sends the signal. It runs only while a body does, to spare ordinary tests."""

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
        """Send the signal now, since a body that sleeps uses no processor time and gets no tick."""
        if self.is_installed:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def handle(self, number: int, frame: FrameType | None) -> None:
        before, self._handled_at = self._handled_at, time.thread_time()
        if watchdog := _current.get()():
            watchdog._on_signal(frame, self._handled_at - before)

    def _count(self, bodies: int) -> None:
        was_idle, self._bodies = not self._bodies, self._bodies + bodies
        if self.is_installed and (was_idle or not self._bodies):
            self._handled_at = time.thread_time()
            interval = TICK_SECONDS if self._bodies else 0
            signal.setitimer(signal.ITIMER_VIRTUAL, interval, interval)


_timer = _Timer()


def _up_to_a_coroutine(frame: FrameType | None) -> list[FrameType]:
    """Return the frames from this one out to the nearest coroutine.

    There are none in this module or in the loop's own code, where an exception would lose a task.
    """
    frames = []
    while frame and frame.f_globals is not globals():
        frames.append(frame)
        if frame.f_code.co_flags & CO_COROUTINE:
            return frames
        frame = frame.f_back
    return []


def _raise_again_if_caught(frames: list[FrameType], kind: type[BaseException]) -> None:
    """Raise `kind` again at the next line that one of these frames runs.

    A loop around a bare `except:` can be left only by an exception from inside that clause.
    """

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise kind
        return trace

    for frame in frames:
        if not is_our_frame(frame):
            frame.f_trace = trace
    sys.settrace(lambda *_: None)


def _raise_in(thread: int, kind: type[BaseException]) -> None:
    """Raise `kind` in another thread, at its next line of Python."""
    import ctypes

    set_exception, this_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc, threading.get_ident()
    # Under a tracer such as coverage, Python 3.11 spins in every thread until some thread has
    # taken such an exception. The other one may be blocked for long, so this one takes one too.
    with suppress(InterruptedError):
        set_exception(ctypes.c_ulong(thread), ctypes.py_object(kind))
        set_exception(ctypes.c_ulong(this_thread), ctypes.py_object(InterruptedError))
