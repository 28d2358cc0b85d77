"""Running evals and their fixtures on pytest-asyncio's session loop."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import pytest

RUNNER_FIXTURE = "_function_scoped_runner"
"""The fixture that pytest-asyncio adds to every async test."""


@contextmanager
def session_loop(request: pytest.FixtureRequest) -> Iterator[asyncio.AbstractEventLoop]:
    """Provide pytest-asyncio's session loop, or a new loop if that plugin is turned off."""
    if request.config.pluginmanager.has_plugin("asyncio"):
        yield request.getfixturevalue("_session_scoped_runner").get_loop()
    else:
        with asyncio.Runner() as runner:
            yield runner.get_loop()


@contextmanager
def on_session_loop(fixture: Callable[..., object]) -> Iterator[None]:
    """Have an async fixture run on the same loop as its eval, however it is declared."""
    function = getattr(fixture, "__func__", fixture)
    with pytest.MonkeyPatch.context() as patch:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            patch.setattr(function, "_force_asyncio_fixture", True, raising=False)
            patch.setattr(function, "_loop_scope", "session", raising=False)
        yield


def call_without_a_runner(item: pytest.Function) -> None:
    """Keep pytest-asyncio from replacing the item's function with one that runs the loop."""
    item.runtest = partial(pytest.Function.runtest, item)  # type: ignore[method-assign]
