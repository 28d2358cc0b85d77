"""Telling a live run from a killed one. The system frees a lock however its holder ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.results.store import Store

PATIENCE = 0.1
"""Asking takes the lock for an instant, which others must not mistake for a run."""


@contextmanager
def hold(store: Store, run_id: str) -> Iterator[None]:
    """Make the run live. Raises `RUN_LIVE` if another process has it."""
    with _locked(store, run_id):
        try:
            yield
        finally:
            # While it is still held, so that it cannot be the next holder's file that goes.
            _path(store, run_id).unlink(missing_ok=True)


def is_live(store: Store, run_id: str) -> bool:
    if not _path(store, run_id).exists():
        return False
    try:
        with _locked(store, run_id):
            return False
    except ReevalError:
        return True
    except OSError:  # A copy that cannot be written to is not one that a run is writing.
        return False


def live_runs(store: Store) -> set[str]:
    return {lock.stem for lock in store.home.glob("live/*.lock") if is_live(store, lock.stem)}


def _locked(store: Store, run_id: str) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout

    lock = FileLock(_path(store, run_id), thread_local=False)
    try:
        return lock.acquire(timeout=PATIENCE, poll_interval=PATIENCE / 10)
    except Timeout:
        message = f"run {run_id} is still going on. Wait for it, and watch with: reeval status"
        raise ReevalError(Code.RUN_LIVE, message) from None


def _path(store: Store, run_id: str) -> Path:
    return store.home / "live" / f"{run_id}.lock"
