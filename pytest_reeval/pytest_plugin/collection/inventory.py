"""Listing every eval, selected or not, so that a comparison can tell "not run" from "removed"."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

import pytest

from pytest_reeval.plan.attempts import EvalPlan, PlannedAttempt
from pytest_reeval.plan.locate import path_in
from pytest_reeval.pytest_plugin.collection.expansion import plan_of


class EvalInventory:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._evals: dict[Path, dict[EvalPlan, None]] = defaultdict(dict)
        self._unplanned: set[Path] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if isinstance(planned := plan_of(item), PlannedAttempt):
            self._evals[item.path][planned.eval] = None
        elif planned:
            self._unplanned.add(item.path)

    def by_file(self, root: Path) -> dict[str, dict[str, list[str]]]:
        """Return the cells of each eval, for each project file that was collected whole."""
        config = self._config
        # Both --last-failed and a node id keep a file's other items from being collected at all.
        if config.getoption("lf", False):
            return {}
        named = (arg.partition("::")[0] for arg in config.args if "::" in arg)
        in_part = {Path(os.path.normpath(config.invocation_params.dir / path)) for path in named}
        in_part |= self._unplanned
        return {
            name.as_posix(): {each.id: [cell.key for cell in each.plan.cells] for each in evals}
            for path, evals in self._evals.items()
            if path not in in_part and (name := path_in(root, path))
        }
