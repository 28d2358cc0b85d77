"""Opening a project's runs from the command line, without the cost of planning its evals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click

from pytest_reeval.cli.output import Output
from pytest_reeval.history.archive import Archive
from pytest_reeval.history.options import HistoryOptions
from pytest_reeval.plan.locate import config_files
from pytest_reeval.spec.datafile import read_toml, read_yaml
from pytest_reeval.spec.declared import Declared, Origin
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import shown


class _Config(Declared):
    history: HistoryOptions = HistoryOptions.model_construct()


@dataclass(frozen=True)
class Reader:
    """What a command that reads runs is given."""

    output: Output
    archive: Archive
    options: HistoryOptions


def reads_runs(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Give a command the option --config, and a `Reader` as its first argument."""

    @click.option("--config", type=Path, metavar="PATH", help="The config, if not the nearest.")
    @click.pass_obj
    @wraps(command)
    def with_reader(output: Output, /, config: Path | None, **arguments: Any) -> int | None:
        root, options = find_project(config)
        with Archive(root, root / options.dir, output.warn) as archive:
            return command(Reader(output, archive, options), **arguments)

    return with_reader


def find_project(config: Path | None) -> tuple[Path, HistoryOptions]:
    """The root, and what its config says of history."""
    if config:
        return config.absolute().parent, _history_options(config)
    here = Path.cwd()
    for folder in (here, *here.parents):
        match config_files(folder):
            case [file]:
                return folder, _history_options(file)
            case [first, second, *_]:
                message = f"{shown(first)} and {shown(second)} are both configs."
                raise ReevalError(Code.BAD_CONFIG, f"{message} Keep one, or pass --config.")
        # A project that has no config file is known by its runs.
        if (folder / ".reeval" / "runs").is_dir():
            return folder, HistoryOptions()
    return here, HistoryOptions()


def _history_options(file: Path) -> HistoryOptions:
    name = shown(file)
    if file.suffix == ".toml":
        data = read_toml(file, name).get("tool", {}).get("reeval")
    else:
        data = read_yaml(file, name)
    if isinstance(data, dict):
        data = {"history": data["history"]} if "history" in data else {}
    return _Config.from_data(data or {}, Origin(name, file.parent, is_config_file=True)).history
