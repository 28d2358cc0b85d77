"""Calls the supervisor's functions, and turns the ways in which a sandbox fails into errors."""

from __future__ import annotations

import asyncio
import io
from typing import IO

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line
from pytest_reeval.sandbox.process import Process, Stdin
from pytest_reeval.sandbox.supervisor import constants
from pytest_reeval.sandbox.supervisor.constants import DONE, MAY_BE_QUICK, QUICK_BYTES
from pytest_reeval.sandbox.transport.channel import Channel

MAX_ANSWER_BYTES = 256 << 20
"""The largest file or diff that the host will hold in memory."""

MAX_KILLED_TRIES = 5
"""How often a function is run while root kills it. An agent's `pkill python` may hit one try."""

LAST_CALL_SECONDS = 20.0
"""How long root may hold up a function that is called after an attempt's time has run out."""

_SIGNALLED = 128
"""A process that a signal ended has an exit code above this."""


class SupervisorFunctions:
    def __init__(self, channel: Channel) -> None:
        self.is_guarded = False
        """Whether a command was allowed to run as root, which can interfere with a function."""

        self.has_failed = False
        self._channel = channel
        self._tampering: ReevalError | None = None

    async def guard(self) -> None:
        """Have the supervisor protect itself, before the first command that may run as root."""
        if not self.is_guarded:
            await self._channel.ask("guard")
            self.is_guarded = True

    async def call(self, function: str, stdin: Stdin = b"", **arguments: object) -> bytes:
        """Run a function, and return what it prints."""
        is_small = isinstance(stdin, bytes) and len(stdin) <= QUICK_BYTES
        if function in MAY_BE_QUICK and is_small and not self.is_guarded:
            request = self._channel.request("quick", function=function, stdin=stdin, **arguments)
            await request.until(lambda: request.closed)
            if request.close_payload.startswith(DONE):
                return request.close_payload.removeprefix(DONE)
        output = io.BytesIO()
        await self.run(function, stdin, output, MAX_ANSWER_BYTES, **arguments)
        return output.getvalue()

    async def run(
        self, function: str, stdin: Stdin, out: IO[bytes], limit: int, /, **arguments: object
    ) -> None:
        """Run a function in a fork, and write up to `limit` bytes to `out`."""
        for _ in range(MAX_KILLED_TRIES):
            if self._tampering:
                raise self._tampering
            job = self._channel.request_job("function", function=function, **arguments)
            process = Process(self._channel, *job)
            try:
                async with asyncio.timeout(self._time_limit()):
                    await process.or_kill(process.feed_and_copy(stdin, out, limit))
            except TimeoutError:
                raise self._tampered(f"a process holds up its {function}") from None
            if (exit_code := await process.wait()) == 0:
                return
            if exit_code <= _SIGNALLED or not self.is_guarded:
                break
            await self.check_health()
            out.seek(0)
            out.truncate()
        else:
            raise self._tampered(f"a process keeps killing its {function}")
        reason = " ".join(process.stderr_tail.decode(errors="replace").split())[-500:]
        if exit_code == constants.REFUSED:
            raise ReevalError(Code.MISUSE, reason)
        if exit_code == constants.TAMPERED and self.is_guarded:
            raise self._tampered(reason)
        await self.check_health()
        self.has_failed = True
        reason = reason or f"exit code {exit_code}"
        raise ReevalError(Code.SANDBOX_FAILED, f"{function} failed in the sandbox: {reason}")

    async def check_health(self) -> None:
        if self._tampering:
            raise self._tampering
        ask = self._channel.ask
        kills, is_full = await asyncio.gather(ask("oom_kills"), ask("is_disk_full"))
        if kills:
            size = await ask("memory_limit") >> 20
            limit = f"{size >> 10}g" if size % 1024 == 0 else f"{size}m"
            why = (
                f"at the {limit} limit. Raise the sandbox's memory, as in docker(memory=...)."
                if size
                else "as this machine ran out. Run fewer attempts at once, or use docker()."
            )
            message = f"out of memory: {kills} process{'es' if kills > 1 else ''} killed {why}"
            raise ReevalError(Code.OUT_OF_MEMORY, message)
        if is_full:
            message = "out of disk: the sandbox has no space left. Free some where it runs."
            raise ReevalError(Code.OUT_OF_DISK, message)

    def _time_limit(self) -> float | None:
        """Limit a call by a task that was cancelled, since nothing will cancel that task again."""
        task = asyncio.current_task()
        return LAST_CALL_SECONDS if self.is_guarded and task and task.cancelling() else None

    def _tampered(self, how: str) -> ReevalError:
        message = f"a command that ran as root tampered with the supervisor: {one_line(how)}"
        self._tampering = self._tampering or ReevalError(Code.TAMPERED, message)
        return self._tampering
