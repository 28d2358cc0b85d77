"""The trace and the logs of one attempt, each within a bound."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pytest_reeval.attempt.evidence import ExecResult, Printed
from pytest_reeval.attempt.steps import (
    MAX_CHARACTERS,
    CommandResult,
    Restorable,
    SandboxStep,
)
from pytest_reeval.common.host import Phase
from pytest_reeval.common.text import clip, shorten
from pytest_reeval.sandbox.process import Completed

MAX_PAYLOAD = 64 * 1024
MAX_OUTPUT = 64 * 1024
MAX_READ = 8 * 1024
MAX_COMMANDS = 1000
"""The last so many commands keep their output, for the logs and for a judge."""


class TraceLog:
    def __init__(self, buffer_size: int, echo: Callable[[Phase, str, str | None], None]) -> None:
        self.entries: deque[dict[str, Any]] = deque()
        self.dropped = 0
        self.commands: deque[tuple[int, ExecResult]] = deque(maxlen=MAX_COMMANDS)
        self.setup_log: list[str] = []
        self.restorable = Restorable()
        self._room_for_steps = MAX_CHARACTERS
        self._room = buffer_size
        self._echo = echo

    def trace(self, phase: Phase, message: str, *, raw: object = None) -> None:
        entry = {"ts": datetime.now(UTC), "phase": phase, "message": clip(message, MAX_PAYLOAD)}
        payload = None
        if raw is not None:
            text = raw if isinstance(raw, str) else json.dumps(raw, default=repr)
            entry["raw"] = payload = shorten(text, MAX_PAYLOAD)
        self.entries.append(entry)
        self._room -= _size(entry)
        while self._room < 0:
            self._room += _size(self.entries.popleft())
            self.dropped += 1
        self._echo(phase, message, payload)

    def began(self, step: SandboxStep) -> None:
        self._count(200 + len(step.text) + len(step.data) + len(str(step.env)))
        if self.restorable.complete:
            self.restorable.steps.append(step)

    def ran(self, step: SandboxStep, done: Completed) -> None:
        step.result = kept = result_of(done)
        self._count(len(kept.stdout) + len(kept.stderr))
        result = ExecResult.of(step.text, done, Printed(kept.stdout), Printed(kept.stderr))
        number = self.commands[-1][0] + 1 if self.commands else 1
        self.commands.append((number, result))
        self.trace("check", f"$ {result.command} -> {result.ending}")

    def read(self, path: str, turn: int, content: bytes | None) -> None:
        self.began(step := SandboxStep("read", path, turn, result=result_of_read(content)))
        self._count(len(step.result.stdout) if step.result else 0)

    def _count(self, characters: int) -> None:
        self._room_for_steps -= characters
        self.restorable.complete = self._room_for_steps >= 0


def result_of(done: Completed) -> CommandResult:
    stdout, stderr = (
        shorten(output.decode(errors="replace"), MAX_OUTPUT)
        for output in (done.stdout, done.stderr)
    )
    return CommandResult(None if done.timed_out else done.exit_code, stdout, stderr)


def result_of_read(content: bytes | None) -> CommandResult:
    """As `cat` would have it."""
    text = shorten((content or b"").decode(errors="replace"), MAX_READ)
    return CommandResult(int(content is None), text, "")


def _size(entry: dict[str, Any]) -> int:
    return 100 + len(entry["message"]) + len(entry.get("raw", ""))
