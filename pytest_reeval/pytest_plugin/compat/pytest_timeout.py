"""Applying pytest-timeout's limit to an eval.

pytest-timeout would time the item's whole protocol, most of which is spent waiting for other
attempts. The attempt's own clock therefore enforces the limit, and pytest-timeout's timer only
catches code that blocks.
"""

from __future__ import annotations

import types
from collections.abc import Awaitable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.spec.values import show_seconds

__tracebackhide__ = True

TIMER_DELAY_SECONDS = 1.0
"""How much later than the attempt's clock the timer runs out."""


class TimeLimit:
    _armed: ClassVar[list[TimeLimit]] = []
    """The limits that are armed, innermost last, of which only the last has its timer set.

    The process has one alarm signal, and a body may run while another item's fixture awaits.
    """

    def __init__(self, item: pytest.Item, plugin: Any, settings: Any) -> None:
        self.seconds: float = settings.timeout
        self.covers_fixtures = not settings.func_only
        self._item = item
        self._plugin = plugin
        self._settings = settings._replace(timeout=self.seconds + TIMER_DELAY_SECONDS)

    @classmethod
    def of(cls, item: pytest.Item) -> TimeLimit | None:
        if not (plugin := item.config.pluginmanager.get_plugin("timeout")):
            return None
        settings = plugin._get_item_settings(item)
        is_off = not settings.disable_debugger_detection and plugin.is_debugging()
        return cls(item, plugin, settings) if (settings.timeout or 0) > 0 and not is_off else None

    def fault(self) -> ReevalError | None:
        """Return an infra error if the limit is the whole suite's, which says nothing of agents."""
        if self._item.get_closest_marker("timeout"):
            return None
        return ReevalError(
            Code.LIMIT_EXCEEDED,
            f"pytest-timeout's limit of {show_seconds(self.seconds)} for every test ended the "
            "attempt. To leave it to the eval's own timeout, add @pytest.mark.timeout(0).",
        )

    @contextmanager
    def armed(self) -> Iterator[None]:
        for outer in self._armed[-1:]:
            outer._cancel()
        self._armed.append(self)
        self._set()
        try:
            yield
        finally:
            self._armed.pop()._cancel()
            for outer in self._armed[-1:]:
                outer._set()

    @types.coroutine
    def armed_between_awaits(self, body: Awaitable[object]) -> Generator[Any, Any, None]:
        """Await the body, with the timer set only while the body's own code is running."""
        steps = body.__await__()
        resume: Any = steps.send
        given = None
        while True:
            try:
                with self.armed():
                    awaited = resume(given)
            except StopIteration:
                return
            try:
                resume, given = steps.send, (yield awaited)
            except BaseException as error:
                resume, given = steps.throw, error

    def _set(self) -> None:
        self._plugin.pytest_timeout_set_timer(self._item, self._settings)

    def _cancel(self) -> None:
        self._plugin.pytest_timeout_cancel_timer(self._item)
