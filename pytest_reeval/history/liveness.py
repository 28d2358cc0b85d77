"""Tells a live run from a killed one by a file lock, which is released however its holder ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.results.store import Store

LOCK_WAIT_SECONDS = 0.1
"""`is_live` takes the lock for an instant. Others wait this long, so as not to take it for a
run."""


@contextmanager
def hold(store: Store, run_id: str) -> Iterator[None]:
    """Mark the run as live inside this block. Raise `RUN_LIVE` if another process is running it."""
    with _locked(store, run_id):
        try:
            yield
        finally:
            # Delete the file while the lock is still held, or it might be the next holder's file.
            _path(store, run_id).unlink(missing_ok=True)


def is_live(store: Store, run_id: str) -> bool:
    if not _path(store, run_id).exists():
        return False
    try:
        with _locked(store, run_id):
            return False
    except ReevalError:
        return True
    except OSError:  # No run can be writing to a folder that is read-only.
        return False


def live_runs(store: Store) -> set[str]:
    return {lock.stem for lock in store.home.glob("live/*.lock") if is_live(store, lock.stem)}


def _locked(store: Store, run_id: str) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout

    lock = FileLock(_path(store, run_id), thread_local=False)
    try:
        return lock.acquire(timeout=LOCK_WAIT_SECONDS, poll_interval=LOCK_WAIT_SECONDS / 10)
    except Timeout:
        message = f"run {run_id} is still going on. Wait for it, and watch with: reeval status"
        raise ReevalError(Code.RUN_LIVE, message) from None


def _path(store: Store, run_id: str) -> Path:
    return store.home / "live" / f"{run_id}.lock"
