"""Programs that are copied into the sandbox. Most run one turn of an agent that is an SDK."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files

from pytest_reeval.harness.cli import Command, Setting


def run_with(
    interpreter: Sequence[str], runner: str, options: Mapping[str, object], setting: Setting
) -> Command:
    """Return the command that starts a program of this folder, with a file of options for it."""
    placed = {
        f"{setting.home}/.reeval/{runner}": source(runner),
        f"{setting.home}/.reeval/{runner}.json": json.dumps(options),
    }
    return Command([*interpreter, *placed], files=placed)


@functools.cache
def source(runner: str) -> str:
    return files(__name__).joinpath(runner).read_text(encoding="utf-8")
