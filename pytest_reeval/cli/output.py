"""What a command prints: lines for people or, with --json, one envelope for programs."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

from pytest_reeval.common.errors import ReevalError, WarningCode
from pytest_reeval.common.text import printable

_COLOURS = {"good": "green", "bad": "red", "warning": "yellow"}


class CommandOutput:
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json

        self.data: object = None
        """The envelope's `data`."""

        self._errors: list[dict[str, object]] = []
        self._warnings: list[dict[str, object]] = []

    def say(self, text: str, tone: str = "plain") -> None:
        if not self.as_json:
            click.secho(printable(text), fg=_COLOURS.get(tone))

    def lines(self, lines: Iterable[tuple[str, str]]) -> None:
        for text, tone in () if self.as_json else lines:
            self.say(text, tone)

    def warn(self, code: WarningCode, message: str) -> None:
        self._warnings.append({"code": code.name, "message": message})
        if not self.as_json:
            click.secho(printable(f"warning: {message}"), fg="yellow", err=True)

    def fail(self, error: ReevalError) -> int:
        """Report an error, and return its exit code."""
        code = error.code
        self._errors.append({"code": code.name, "message": str(error), "retryable": code.retryable})
        if not self.as_json:
            click.secho(printable(f"reeval: {error}"), fg="red", err=True)
        return code.exit

    def close(self, *, ok: bool) -> None:
        if self.as_json:
            envelope = {"data": self.data, "errors": self._errors, "warnings": self._warnings}
            click.echo(json.dumps({"ok": ok} | envelope, default=str))


def terminal_width() -> int:
    return max(40, shutil.get_terminal_size().columns)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirect the descriptor itself, so that no child process can write into the envelope."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
