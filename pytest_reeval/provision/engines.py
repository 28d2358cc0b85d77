"""Spreads work over a sandbox's engines, any of which may go away and come back."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.provision.recipe import Recipe

T = TypeVar("T")

RESTART_WAIT_SECONDS = 30.0
"""How many seconds attempts wait when no engine answers, which gives one time to restart."""

_POLL_SECONDS = 0.5
_TRY_ANOTHER_ENGINE = {
    *(Code.ENGINE_UNAVAILABLE, Code.SANDBOX_FAILED),
    *(Code.IMAGE_MISSING, Code.IMAGE_CONFIG, Code.IMAGE_TRANSIENT, Code.IMAGE_RESOURCE),
}

_without_engines_since: dict[str, float] = {}


async def on_each(recipe: Recipe, host: Host, work: Callable[[Recipe, Host], Awaitable[T]]) -> T:
    """Do `work` on every engine that answers, and return the first engine's result."""
    if len(recipe.per_engine) == 1:
        (only,) = recipe.per_engine.values()
        return await work(only, host)

    async def on(engine: str) -> T | ReevalError:
        labelled = replace(host, say=lambda line: host.say(f"{engine}: {line}"))
        try:
            return await work(recipe.per_engine[engine], labelled)
        except ReevalError as error:
            if error.code is Code.ENGINE_UNAVAILABLE:
                return error
            raise _naming(engine, error) from None

    outcomes = await asyncio.gather(*map(on, recipe.per_engine))
    failures = {
        engine: outcome
        for engine, outcome in zip(recipe.per_engine, outcomes, strict=True)
        if isinstance(outcome, ReevalError)
    }
    if len(failures) == len(outcomes):
        raise ReevalError(Code.ENGINE_UNAVAILABLE, _all_of(failures))
    await _warn_of(host, failures)
    return next(outcome for outcome in outcomes if not isinstance(outcome, ReevalError))


async def on_any(
    recipe: Recipe, host: Host, position: int, work: Callable[[str], Awaitable[T]]
) -> T:
    """Do `work` on the engine that `position` selects or, if that fails, on another."""
    sandbox = repr(recipe.backend)
    while True:
        failures: dict[str, ReevalError] = {}
        for engine in _in_order(list(recipe.per_engine), position):
            await _warn_of(host, failures)
            try:
                result = await work(engine)
            except ReevalError as error:
                if error.code not in _TRY_ANOTHER_ENGINE:
                    raise
                failures[engine] = error
            else:
                _without_engines_since.pop(sandbox, None)
                return result
        may_restart = any(error.code is Code.ENGINE_UNAVAILABLE for error in failures.values())
        since = time.monotonic()
        if may_restart:
            since = _without_engines_since.setdefault(sandbox, since)
        if not may_restart or time.monotonic() - since >= RESTART_WAIT_SECONDS:
            raise ReevalError(Code.SANDBOX_FAILED, _all_of(failures))
        await asyncio.sleep(_POLL_SECONDS)


def has_stopped_waiting() -> bool:
    """Return whether a sandbox has waited too long for an engine, so that attempts fail at once."""
    return any(
        time.monotonic() - since >= RESTART_WAIT_SECONDS
        for since in [*_without_engines_since.values()]
    )


async def once_it_answers(host: Host, key: str, work: Callable[[], Awaitable[T]]) -> T:
    """Call `host.once`, but repeat work that failed for another caller because of a lost engine."""
    tries, is_mine = itertools.count(), False

    async def mine() -> T:
        nonlocal is_mine
        is_mine = True
        return await work()

    while True:
        try:
            return await host.once(f"{key} {next(tries)}", mine)
        except ReevalError as error:
            if is_mine or error.code is not Code.ENGINE_UNAVAILABLE:
                raise


def _in_order(engines: list[str], position: int) -> Iterator[str]:
    """Order the engines so that consecutive positions spread first and second choices evenly."""
    while engines:
        position, index = divmod(position, len(engines))
        yield engines.pop(index)


async def _warn_of(host: Host, failures: dict[str, ReevalError]) -> None:
    for engine, error in failures.items():
        problem = _naming(engine, error).message

        async def say(problem: str = problem) -> None:
            host.say(f"reeval: {problem}\nAttempts go to the other engines for now.")

        await host.once(f"told {engine} {error.code.name}", say)


def _all_of(failures: dict[str, ReevalError]) -> str:
    first, *others = (_naming(*failure).message for failure in failures.items())
    return "\n".join([f"no engine can be used: {first}", *others]) if others else first


def _naming(engine: str, error: ReevalError) -> ReevalError:
    """Return the error with the engine's name in its message."""
    return error if engine in error.message else ReevalError(error.code, f"on {engine}, {error}")
