"""Opening a project's runs from the command line, without the cost of planning its evals."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import click

from pytest_reeval.cli.options import config_option
from pytest_reeval.cli.output import CommandOutput
from pytest_reeval.common.datafile import read_config_data
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import shown
from pytest_reeval.history.archive import Archive
from pytest_reeval.history.options import HistoryOptions
from pytest_reeval.plan.locate import config_files
from pytest_reeval.spec.declared import Declared, Origin


class _HistoryConfig(Declared):
    history: HistoryOptions = HistoryOptions.model_construct()


@dataclass(frozen=True)
class ProjectPaths:
    """A project's folder, and its config file if it has one."""

    root: Path
    config: Path | None = None

    @classmethod
    def find(cls, config: Path | None) -> ProjectPaths:
        if config:
            return cls(Path(os.path.abspath(config)).parent, config)
        here = Path.cwd()
        for folder in (here, *here.parents):
            match config_files(folder):
                case [file]:
                    return cls(folder, file)
                case [first, second, *_]:
                    message = f"{shown(first)} and {shown(second)} are both configs."
                    raise ReevalError(Code.BAD_CONFIG, f"{message} Keep one, or pass --config.")
            # A project that has no config file is known by its runs.
            if (folder / ".reeval" / "runs").is_dir():
                return cls(folder)
        return cls(here)

    @cached_property
    def history_options(self) -> HistoryOptions:
        """The config's `history`. Checking the rest would take longer than most commands do."""
        if not self.config:
            return HistoryOptions()
        data = read_config_data(self.config, name := shown(self.config))
        if isinstance(data, dict):
            data = {"history": data.get("history")}
        return _HistoryConfig.from_data(data, Origin(name, self.root, is_config_file=True)).history

    @property
    def history(self) -> Path:
        return self.root / self.history_options.dir


@dataclass(frozen=True)
class ProjectRuns:
    """What a command that reads runs is given."""

    output: CommandOutput
    archive: Archive
    paths: ProjectPaths


def reads_runs(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Give a command the option --config, and a `ProjectRuns` as its first argument."""

    @config_option
    @click.pass_obj
    @wraps(command)
    def with_reader(output: CommandOutput, /, config: Path | None, **arguments: Any) -> int | None:
        paths = ProjectPaths.find(config)
        with Archive(paths.root, paths.history, output.warn) as archive:
            return command(ProjectRuns(output, archive, paths), **arguments)

    return with_reader
