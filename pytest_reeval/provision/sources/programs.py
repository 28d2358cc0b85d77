"""Runs the host's own programs, without letting them prompt the user."""

from __future__ import annotations

import asyncio
import os
import signal
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.spec.values import show_seconds

TIMEOUT_SECONDS = 30 * 60


@dataclass(frozen=True)
class ProgramOutput:
    ok: bool
    stdout: str
    stderr: str


async def run(
    command: Sequence[str | Path], env: Mapping[str, str], cwd: Path, stdin: Iterable[bytes] = ()
) -> ProgramOutput:
    """Run a program to its end. Iterating over `stdin` may block."""
    with tempfile.TemporaryFile() as file:
        await asyncio.to_thread(file.writelines, stdin)
        file.seek(0)
        return await _run(command, env, cwd, file)


async def _run(
    command: Sequence[str | Path], env: Mapping[str, str], cwd: Path, stdin: IO[bytes]
) -> ProgramOutput:
    try:
        # In a session of its own, the program has no terminal to prompt on.
        process = await asyncio.create_subprocess_exec(
            *command,
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
    except FileNotFoundError:
        message = f"{command[0]} is needed to fetch it, and is not on this machine's PATH"
        raise ReevalError(Code.FETCH_FAILED, message) from None
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
    except TimeoutError:
        message = f"{command[0]} had not finished after {show_seconds(TIMEOUT_SECONDS)}"
        raise ReevalError(Code.FETCH_TRANSIENT, message) from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    ok = process.returncode == 0
    return ProgramOutput(ok, os.fsdecode(stdout), stderr.decode(errors="replace"))
