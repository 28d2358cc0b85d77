"""The hooks through which pytest's setup, call and teardown of an eval reach its `ItemRun`."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from pytest_reeval.pytest_plugin import heap
from pytest_reeval.pytest_plugin.capture import routing
from pytest_reeval.pytest_plugin.compat.pytest_asyncio import on_session_loop
from pytest_reeval.pytest_plugin.execution import item_run

__tracebackhide__ = True


class ItemHooks:
    _is_setting_up_an_eval = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item_run.key not in item.stash:
            return (yield)
        self._is_setting_up_an_eval = True
        try:
            with item.stash[item_run.key].in_fixtures("setup"):
                return (yield)
        finally:
            self._is_setting_up_an_eval = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if not self._is_setting_up_an_eval:
            return (yield)
        # A thread or a process that a wider fixture starts will outlive this attempt's output.
        owner = nullcontext() if fixturedef.scope == "function" else routing.owned_by(None)
        with on_session_loop(fixturedef.func), owner:
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if item_run.key not in pyfuncitem.stash:
            return None
        pyfuncitem.stash[item_run.key].call()
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item_run.key not in item.stash:
            return (yield)
        with item.stash[item_run.key].in_fixtures("teardown"):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if not call.excinfo:
            return (yield)
        if current := item.stash.get(item_run.key, None):
            current.errors.setdefault(call.when, call.excinfo.value)
        # pytest parses the source to show it. If a failed task is garbage collected meanwhile, it
        # logs a traceback, which parses too, and some Python 3.11s crash (CPython issue 106905).
        with heap.paused():
            return (yield)
