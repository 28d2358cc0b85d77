"""Giving the process to an attempt that is caught patching it, until its body ends.

All bodies run on one event loop. While one has the process, the loop runs no step of the others, so
none of them sees the patch. Their agents keep working, and their clocks are paused.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest import mock

from pytest_reeval.attempt.clock import Clock
from pytest_reeval.pytest_plugin.compat.pytest_fixtures import MONKEYPATCH_METHODS

__tracebackhide__ = True

_WAYS_TO_PATCH: dict[str, tuple[object, tuple[str, ...]]] = {
    "os.environ": (type(os.environ), ("__setitem__", "__delitem__")),
    "os.chdir": (os, ("chdir",)),
    "mock.patch": (type(mock.patch.object(os, "sep")), ("__enter__",)),
    "mock.patch.dict": (mock.patch.dict, ("_patch_dict",)),
    "MonkeyPatch": MONKEYPATCH_METHODS,
}


@dataclass(eq=False)
class ConcurrentBody:
    """The body of an attempt that runs beside others, with the tasks that it starts."""

    clock: Clock
    is_trusted: bool
    """Whether the eval declares that it may run beside others, whatever it does."""

    is_running: bool = True
    patched_with: str | None = None


_body: ContextVar[ConcurrentBody | None] = ContextVar("body", default=None)


class ExclusiveAccess:
    def __init__(self) -> None:
        self._holders: list[ConcurrentBody] = []
        """The bodies that have patched the process. Only the first of them may run."""

        self._waiting: list[Callable[[], object]] = []
        self._paused = ExitStack()
        self._replaced: list[tuple[object, str, object, object]] = []
        self._lock = threading.Lock()

    @property
    def is_held(self) -> bool:
        return bool(self._holders)

    @contextmanager
    def starting(self, body: ConcurrentBody, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Start watching for patches, and give this body any task that is created in the block."""
        if not self._replaced:
            self._replace(loop, "call_soon", partial(self._call_soon, loop.call_soon))
            for way, (target, names) in _WAYS_TO_PATCH.items():
                for name in names:
                    if original := getattr(target, name, None):
                        self._replace(target, name, self._detecting(way, original))
        token = _body.set(body)
        try:
            yield
        finally:
            _body.reset(token)

    def end(self, body: ConcurrentBody) -> None:
        with self._lock:
            body.is_running = False
            if body not in self._holders:
                return
            self._holders.remove(body)
        self._paused.close()
        waiting, self._waiting = self._waiting, []
        for resume in waiting:
            resume()

    def stop(self) -> None:
        while self._replaced:
            target, name, original, replacement = self._replaced.pop()
            # If a fixture has replaced or restored the attribute since, its value stays.
            if getattr(target, name) is replacement:
                setattr(target, name, original)

    def _replace(self, target: object, name: str, replacement: object) -> None:
        self._replaced.append((target, name, getattr(target, name), replacement))
        setattr(target, name, replacement)

    def _detecting(self, way: str, original: Callable[..., object]) -> Callable[..., object]:
        @wraps(original)
        def patch(*args: object, **kwargs: object) -> object:
            if (body := _body.get()) and not body.is_trusted and not body.patched_with:
                with self._lock:
                    if body.is_running:
                        body.patched_with = way
                        self._holders.append(body)
            return original(*args, **kwargs)

        return patch

    def _call_soon(
        self, call_soon: Any, callback: Any, *args: object, context: Context | None = None
    ) -> object:
        """Schedule a step of a task, and hold it back while another body has the process."""
        if not (body := context and context.get(_body)):
            return call_soon(callback, *args, context=context)

        def step() -> None:
            if self._holders and self._holders[0] is not body:
                self._paused.enter_context(body.clock.paused())
                self._waiting.append(partial(call_soon, step, context=context))
            else:
                callback(*args)

        return call_soon(step, context=context)
