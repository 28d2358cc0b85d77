"""`reeval run` and `reeval validate`: pytest, selecting evals alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import click
import pytest

from pytest_reeval.cli.output import Output
from pytest_reeval.pytest_plugin import options

_PASS_ON = {"ignore_unknown_options": True}


@click.command(context_settings=_PASS_ON, epilog=options.short_help())
@click.argument("words", nargs=-1, metavar="[PATH or FILTER]...", type=click.UNPROCESSED)
@click.pass_obj
def run(output: Output, words: Sequence[str]) -> int:
    """Run the evals in these paths, or with these words in their id or their cell's key.

    Every option of pytest works here too.
    """
    front = _Front()
    with _stdout_to_stderr() if output.as_json else nullcontext():
        code = pytest.main(["--reeval-evals-only", *map(options.in_full, words)], [front])
    if director := front.config and front.config.pluginmanager.get_plugin("reeval-director"):
        output.data = director.result()
        for problem in director.problems if output.as_json else ():
            output.fail(problem)
    return 2 if code == pytest.ExitCode.USAGE_ERROR else int(code)


@click.command(context_settings=_PASS_ON)
@click.argument("words", nargs=-1, metavar="[PATH or FILTER]...", type=click.UNPROCESSED)
@click.pass_context
def validate(context: click.Context, words: Sequence[str]) -> int:
    """Try each eval with its oracle, its canaries, and an agent that does nothing.

    It names each eval that is unsound, which exits 1, or unproven. No real agent is called.
    """
    code: int = context.invoke(run, words=[*words, "--reeval-profile=validate"])
    return code


class _Front:
    """Once pytest has told options from arguments, those that are no paths become filters."""

    config: pytest.Config | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config, args: list[str]) -> None:
        self.config, known = early_config, early_config.known_args_namespace
        filters = [word for word in known.file_or_dir if not _is_path(word)]
        known.file_or_dir = [word for word in known.file_or_dir if word not in filters]
        args[:] = _as_options(args, filters)
        # xdist starts its workers from these.
        typed = early_config.invocation_params
        early_config.invocation_params = replace(typed, args=_as_options(typed.args, filters))


def _as_options(args: Sequence[str], filters: Sequence[str]) -> tuple[str, ...]:
    rest = list(args)
    for word in filters:
        del rest[len(rest) - 1 - rest[::-1].index(word)]
    return (*rest, *(f"--reeval-filter={word}" for word in filters))


def _is_path(word: str) -> bool:
    path = word.partition("::")[0]
    return path.endswith(".py") or os.path.exists(path)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, so that nothing which an eval starts can write into the envelope."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
