"""Keeping plugins that are meant for ordinary tests from changing what an eval measures.

pytest-rerunfailures needs nothing here: an eval's turn is taken before its hook is asked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.pytest_plugin.collection.expansion import plan_of
from pytest_reeval.pytest_plugin.compat.pytest_internals import ANYIO_FIXTURE

_ACTS_ONLY_WITH = {
    **dict.fromkeys(("_pytest", "pytest_reeval", "pytest_asyncio", "anyio", "xdist"), ""),
    **dict.fromkeys(("pytest_timeout", "pytest_randomly", "_hypothesis_pytestplugin"), ""),
    **dict.fromkeys(("pytest_playwright", "pytest_benchmark", "vscode_pytest"), ""),
    # An eval whose code uses one of these runs alone.
    **dict.fromkeys(("pytest_check", "inline_snapshot"), ""),
    "langsmith": "langsmith",
    "logfire": "--logfire",
    "pytest_cov": "no_cover --cov-context",
    "pytest_django": "django_db django_isolate_apps urls ignore_template_errors",
    "pytest_recording": "vcr block_network --block-network",
    "pytest_trio": "trio",
}
"""Packages that have a hook around every test, or an autouse fixture, and the markers and options
without which these do nothing that an eval's body depends on."""


def is_idle(function: object, item: pytest.Item) -> bool:
    """Whether a plugin's hook or autouse fixture is known to leave this item's body alone."""
    triggers = _ACTS_ONLY_WITH.get(str(getattr(function, "__module__", "")).partition(".")[0])
    return triggers is not None and not any(
        item.config.getoption(name, None) if name[0] == "-" else item.get_closest_marker(name)
        for name in triggers.split()
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """After pytest-randomly, each eval's attempts keep their places, but go in rounds again."""
    attempts = defaultdict(list)
    for place, item in enumerate(items):
        if isinstance(planned := plan_of(item), PlannedAttempt):
            attempts[item.parent, item.name.partition("[")[0]].append((planned.n, place, item))
    for of_eval in attempts.values():
        for (_, place, _), (_, _, item) in zip(of_eval, sorted(of_eval), strict=True):
            items[place] = item


@pytest.hookimpl(wrapper=True)
def pytest_collection_finish(session: pytest.Session) -> Generator[None, Any, Any]:
    """anyio would replace each item that has its marker and lacks its fixture."""
    marked = [
        item
        for item in session.items
        if isinstance(item, pytest.Function) and plan_of(item) and item.get_closest_marker("anyio")
    ]
    for item in marked:
        item.fixturenames.append(ANYIO_FIXTURE)
    try:
        return (yield)
    finally:
        for item in marked:
            item.fixturenames.pop()


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item) -> bool | None:
    """An eval's timer is set by its `TimeLimit`."""
    return True if plan_of(item) else None
