"""Our programs in an agent's sandbox. Most take one turn of an agent that comes as an SDK."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files

from pytest_reeval.harness.cli import Command, Setting


def run_with(
    interpreter: Sequence[str], runner: str, options: Mapping[str, object], setting: Setting
) -> Command:
    """The command that starts a runner of this folder. Its one argument is a file of options."""
    placed = {
        f"{setting.home}/.reeval/{runner}": source(runner),
        f"{setting.home}/.reeval/{runner}.json": json.dumps(options),
    }
    return Command([*interpreter, *placed], files=placed)


@functools.cache
def source(runner: str) -> str:
    return files(__name__).joinpath(runner).read_text(encoding="utf-8")
