"""What an eval did in its agent's sandbox, kept so that a regrade can do it again."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from pytest_reeval.history.stored import StoredRun
from pytest_reeval.results.record import AttemptRecord

FILE = "regrade.json"

MAX_DATA = 256 * 1024
MAX_CHARACTERS = 16 * 2**20
"""Of all the steps of one attempt, with their results."""

Kind = Literal["write", "exec", "start", "serve", "wait", "kill", "capture", "read"]

_LOG = re.compile(
    r"\$ (.*?)\n(?:exit code (\d+)|timed out) after [^\n]*\n--- stdout\n(.*)\n--- stderr\n(.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class CommandResult:
    code: int | None
    """None if its time ran out."""

    stdout: str
    stderr: str


LISTENING = CommandResult(0, "", "")
"""The result of a server that came up."""


@dataclass
class SandboxStep:
    """Two are equal if they ask for the same thing."""

    kind: Kind
    text: str
    """The command, or the path that is written or read."""

    turn: int | None
    """How many turns came before it. None if only its log is left, which has no options either."""

    data: str = ""
    """Its stdin, or what it writes."""

    digest: str = ""
    """In place of data that is binary or too long to keep."""

    env: dict[str, str] = field(default_factory=dict)
    cwd: str = "."
    timeout: float | None = None
    retries: int = 0
    interval: float = 0
    sealed: bool = False

    port: int | None = field(default=None, compare=False)
    result: CommandResult | None = field(default=None, compare=False)

    def give(self, data: bytes) -> None:
        if len(data) <= MAX_DATA and b"\0" not in data:
            with suppress(UnicodeDecodeError):
                self.data = data.decode()
                return
        self.digest = hashlib.sha256(data).hexdigest()


@dataclass
class Restorable:
    """What a regrade needs besides an attempt's record, transcript and patches."""

    steps: list[SandboxStep] = field(default_factory=list)
    complete: bool = True
    """False if there were more steps than are kept."""

    ignored: list[list[tuple[str, str, str]]] = field(default_factory=list)
    """For each turn, the ignored paths that it changed, with their versions before and after.

    A path that ends with a slash stands for whatever changed at or below it.
    """

    @classmethod
    def read(cls, stored: StoredRun, attempt: AttemptRecord) -> Restorable:
        """Raises `ValueError`."""
        from pydantic import TypeAdapter

        if content := stored.read(f"{attempt.folder}/{FILE}"):
            return TypeAdapter(cls).validate_json(content)
        # Earlier releases kept only the commands' logs, and a list of places.
        logs = stored.files(f"{attempt.folder}/checks")
        steps = []
        for name in sorted(logs, key=lambda name: (len(name), name)):
            if log := _LOG.fullmatch((stored.read(name) or b"").decode(errors="replace")):
                result = CommandResult(int(log[2]) if log[2] else None, log[3], log[4])
                steps.append(SandboxStep("exec", log[1], None, result=result))
        ignored = [
            [
                (f"{path.rstrip('/')}/", "", "?")
                for path in turn.unrecorded
                if _is_in_workspace(path)
            ]
            for turn in attempt.turns
        ]
        return cls(steps, ignored=ignored)


A_PROCESS = "a running process"


def _is_in_workspace(unrecorded: str) -> bool:
    return unrecorded != A_PROCESS and not unrecorded.startswith(("~/", "$TMPDIR/"))
