"""Letting `pytest evals/` reach a remote worker. xdist crashes on a path that is relative."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pytest
from xdist import workermanage

from pytest_reeval.plan.locate import config_files


def pass_on_paths(config: pytest.Config) -> None:
    """Only where the paths have a config, since a suite with no evals is left as it is."""
    here, as_copied = config.invocation_params.dir, workermanage.make_reltoroot
    paths = (here / arg.partition("::")[0] for arg in config.args)
    if not any(config_files(folder) for path in paths for folder in (path, *path.parents)):
        return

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
