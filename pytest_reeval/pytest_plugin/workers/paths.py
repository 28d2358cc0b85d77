"""Letting `pytest evals/` reach a remote worker. xdist crashes on a path that is relative."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pytest
from xdist import workermanage


def pass_on_paths(config: pytest.Config) -> None:
    """In any suite, as only the workers know if it has evals. What did not crash is unchanged."""
    as_copied = workermanage.make_reltoroot

    def for_worker(roots: Sequence[Path], arg: str) -> str:
        path, marks, names = arg.partition("::")
        if os.path.exists(path):
            with suppress(ValueError):
                return str(as_copied(roots, [f"{Path(path).resolve()}{marks}{names}"])[0])
        # xdist has not copied it, so it is in the worker's own checkout.
        return arg

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(
        workermanage, "make_reltoroot", lambda roots, args: [for_worker(roots, a) for a in args]
    )
