"""Giving the process to an attempt that turns out to patch it, from then until its body ends.

Bodies take turns on one loop. So if the others get no turn meanwhile, none of them sees the patch.
Their agents work on, and their clocks stand still.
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

import pytest

from pytest_reeval.attempt.clock import Clock

__tracebackhide__ = True

_WAYS_TO_PATCH: dict[str, tuple[object, tuple[str, ...]]] = {
    "os.environ": (type(os.environ), ("__setitem__", "__delitem__")),
    "os.chdir": (os, ("chdir",)),
    "mock.patch": (type(mock.patch.object(os, "sep")), ("__enter__",)),
    "mock.patch.dict": (mock.patch.dict, ("_patch_dict",)),
    "MonkeyPatch": (pytest.MonkeyPatch, ("setattr", "delattr", "setitem", "delitem")),
}


@dataclass(eq=False)
class SharedBody:
    """The body of an attempt that runs beside others, with the tasks that it starts."""

    clock: Clock
    is_trusted: bool
    """Whether the eval says that it may run beside others, whatever it does."""

    is_running: bool = True
    patched_with: str | None = None


_body: ContextVar[SharedBody | None] = ContextVar("body", default=None)


class Exclusive:
    def __init__(self) -> None:
        self._holders: list[SharedBody] = []
        """The bodies that have patched the process, of which the first has it."""

        self._waiting: list[Callable[[], object]] = []
        self._paused = ExitStack()
        self._replaced: list[tuple[object, str, object, object]] = []
        self._lock = threading.Lock()

    @property
    def is_held(self) -> bool:
        return bool(self._holders)

    @contextmanager
    def starting(self, body: SharedBody, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """A task that is created in here is that body's."""
        if not self._replaced:
            self._replace(loop, "call_soon", partial(self._call_soon, loop.call_soon))
            for way, (target, names) in _WAYS_TO_PATCH.items():
                for name in names:
                    if original := getattr(target, name, None):
                        self._replace(target, name, self._noticing(way, original))
        token = _body.set(body)
        try:
            yield
        finally:
            _body.reset(token)

    def end(self, body: SharedBody) -> None:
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
            # What a fixture has put there since, or put back, stays.
            if getattr(target, name) is replacement:
                setattr(target, name, original)

    def _replace(self, target: object, name: str, replacement: object) -> None:
        self._replaced.append((target, name, getattr(target, name), replacement))
        setattr(target, name, replacement)

    def _noticing(self, way: str, original: Callable[..., object]) -> Callable[..., object]:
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
        """Every step of a task comes through here."""
        if not (body := context and context.get(_body)):
            return call_soon(callback, *args, context=context)

        def step() -> None:
            if self._holders and self._holders[0] is not body:
                self._paused.enter_context(body.clock.paused())
                self._waiting.append(partial(call_soon, step, context=context))
            else:
                callback(*args)

        return call_soon(step, context=context)
