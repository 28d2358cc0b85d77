"""The trace and the logs of one attempt, each within a bound."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pytest_reeval.attempt.evidence import ExecResult
from pytest_reeval.spec.host import Phase
from pytest_reeval.spec.text import clip, shorten

MAX_PAYLOAD = 64 * 1024
MAX_OUTPUT = 64 * 1024
MAX_COMMANDS = 1000
"""The last so many commands keep their output, for the logs and for a judge."""


class Journal:
    def __init__(self, buffer_size: int, echo: Callable[[Phase, str, str | None], None]) -> None:
        self.entries: deque[dict[str, Any]] = deque()
        self.dropped = 0
        self.commands: deque[tuple[int, ExecResult]] = deque(maxlen=MAX_COMMANDS)
        self.setup_log: list[str] = []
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

    def ran(self, result: ExecResult) -> None:
        stdout, stderr = shorten(result.stdout, MAX_OUTPUT), shorten(result.stderr, MAX_OUTPUT)
        number = self.commands[-1][0] + 1 if self.commands else 1
        self.commands.append((number, replace(result, stdout=stdout, stderr=stderr)))
        self.trace("check", f"$ {result.command} -> {result.ending}")


def _size(entry: dict[str, Any]) -> int:
    return 100 + len(entry["message"]) + len(entry.get("raw", ""))
