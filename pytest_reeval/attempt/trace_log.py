"""The trace of one attempt, and the logs of its setup and its commands."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pytest_reeval.attempt.evidence import ExecResult, OutputText
from pytest_reeval.attempt.steps import MAX_STEP_CHARACTERS, CommandResult, RegradeData, SandboxStep
from pytest_reeval.common.host import Phase
from pytest_reeval.common.text import clip, shorten
from pytest_reeval.sandbox.process import Completed

MAX_ENTRY_CHARACTERS = 64 * 1024
MAX_COMMANDS = 1000
"""How many of the latest commands keep their output, for the logs and for a judge."""


class TraceLog:
    """Holds each log within a limit. The trace drops its oldest entries to make room."""

    def __init__(self, buffer_size: int, show: Callable[[Phase, str, str | None], None]) -> None:
        self.entries: deque[dict[str, Any]] = deque()
        self.dropped = 0
        self.commands: deque[tuple[int, ExecResult]] = deque(maxlen=MAX_COMMANDS)
        self.setup_log: list[str] = []
        self.regrade_data = RegradeData()
        self._room_for_steps = MAX_STEP_CHARACTERS
        self._room_for_entries = buffer_size
        self._show = show

    def trace(self, phase: Phase, message: str, *, raw: object = None) -> None:
        entry = {
            "ts": datetime.now(UTC),
            "phase": phase,
            "message": clip(message, MAX_ENTRY_CHARACTERS),
        }
        payload = None
        if raw is not None:
            text = raw if isinstance(raw, str) else json.dumps(raw, default=repr)
            entry["raw"] = payload = shorten(text, MAX_ENTRY_CHARACTERS)
        self.entries.append(entry)
        self._room_for_entries -= _size(entry)
        while self._room_for_entries < 0:
            self._room_for_entries += _size(self.entries.popleft())
            self.dropped += 1
        self._show(phase, message, payload)

    def add_step(self, step: SandboxStep) -> None:
        self._use_room(200 + len(step.text) + len(step.data) + len(str(step.env)))
        if self.regrade_data.complete:
            self.regrade_data.steps.append(step)

    def add_result(self, step: SandboxStep, done: Completed) -> None:
        """Log a command that has ended. A later try of the same step replaces the step's result."""
        step.result = kept = CommandResult.of_command(done)
        self._use_room(len(kept.stdout) + len(kept.stderr))
        outputs = OutputText(kept.stdout), OutputText(kept.stderr)
        result = ExecResult.of(step.text, done, *outputs)
        number = self.commands[-1][0] + 1 if self.commands else 1
        self.commands.append((number, result))
        self.trace("check", f"$ {result.command} -> {result.ending}")

    def add_read(self, path: str, turn: int, content: bytes | None) -> None:
        result = CommandResult.of_read(content)
        self.add_step(SandboxStep("read", path, turn, result=result))
        self._use_room(len(result.stdout))

    def _use_room(self, characters: int) -> None:
        self._room_for_steps -= characters
        self.regrade_data.complete = self._room_for_steps >= 0


def _size(entry: dict[str, Any]) -> int:
    return 100 + len(entry["message"]) + len(entry.get("raw", ""))
