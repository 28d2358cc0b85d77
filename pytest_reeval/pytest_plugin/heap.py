"""Keeping the garbage collector from looking over, again and again, what lasts the whole run.

Modules, models and items are a quarter of a short run's time to it, and none of them is garbage.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 500_000
_MOST_GARBAGE = 8 << 20

_has_frozen = False


@contextmanager
def thresholds_restored() -> Iterator[None]:
    before = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _SELDOM:
            gc.set_threshold(*before)


@contextmanager
def paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_seldom() -> None:
    gc.set_threshold(_SELDOM)


def set_aside() -> None:
    """Only for a run of evals alone, since an ordinary test may look at the heap."""
    global _has_frozen
    _has_frozen = True
    gc.freeze()


def put_back() -> None:
    """A program that called `pytest.main` goes on, and must be able to free what it had."""
    global _has_frozen
    if _has_frozen:
        gc.unfreeze()
    _has_frozen = False


class Garbage:
    """The collector counts objects, and so would let large patches and transcripts pile up."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        if self._size > _MOST_GARBAGE:
            self._size = 0
            gc.collect()
