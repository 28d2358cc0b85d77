"""Hooks that keep plugins meant for ordinary tests from changing what an eval measures.

pytest-rerunfailures needs none, because this plugin's `pytest_runtest_protocol` runs an eval before
that plugin's is called.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.pytest_plugin.collection.expansion import plan_of
from pytest_reeval.pytest_plugin.compat.pytest_fixtures import ANYIO_FIXTURE


class OtherPluginHooks:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Put each eval's attempts back in rounds, in the places that pytest-randomly gave them."""
        attempts = defaultdict(list)
        for index, item in enumerate(items):
            if isinstance(planned := plan_of(item), PlannedAttempt):
                attempts[item.parent, item.name.partition("[")[0]].append((planned.n, index, item))
        for of_eval in attempts.values():
            for (_, index, _), (_, _, item) in zip(of_eval, sorted(of_eval), strict=True):
                items[index] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Pretend that evals marked anyio have its fixture, because anyio would replace them."""
        marked = [
            item
            for item in session.items
            if isinstance(item, pytest.Function)
            and plan_of(item)
            and item.get_closest_marker("anyio")
        ]
        for item in marked:
            item.fixturenames.append(ANYIO_FIXTURE)
        try:
            return (yield)
        finally:
            for item in marked:
                item.fixturenames.pop()

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Keep pytest-timeout from timing an eval, whose `TimeLimit` sets the timer itself."""
        return True if plan_of(item) else None
