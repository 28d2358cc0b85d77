"""A process in a sandbox, while it runs and once it has ended."""

from __future__ import annotations

import asyncio
import tempfile
import time
import weakref
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.sandbox.supervisor.clip import OUTPUT_LIMIT, Clip
from pytest_reeval.sandbox.supervisor.constants import DEATH_TIMEOUT
from pytest_reeval.sandbox.supervisor.multiplexer import WINDOW, ChannelStream
from pytest_reeval.sandbox.transport.channel import Channel

T = TypeVar("T")

STDERR_TAIL = 16 << 10
MAX_SPOOL_SIZE = 256 << 20


class SpooledOutput:
    """All of one output, in a temporary file once it is large, unless it passes the limit."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(OUTPUT_LIMIT)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def is_past_limit(self) -> bool:
        return self.size > MAX_SPOOL_SIZE

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.is_past_limit:
            self._file.close()
        else:
            self._file.write(data)

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


@dataclass(frozen=True)
class Completed:
    exit_code: int
    """128 plus the signal's number, for a process that was killed."""

    stdout: bytes
    stderr: bytes
    truncated: bool
    """Whether the middle of either output was dropped."""

    timed_out: bool
    duration: float

    spools: tuple[SpooledOutput, ...] = ()
    """The whole of stdout and of stderr, if that was asked for and either was cut."""


class _Valve(asyncio.ReadTransport):
    """What a `StreamReader` shuts while its buffer is full."""

    def __init__(self) -> None:
        self.is_open = asyncio.Event()
        self.is_open.set()

    def pause_reading(self) -> None:
        self.is_open.clear()

    def resume_reading(self) -> None:
        self.is_open.set()


class Process:
    def __init__(
        self, channel: Channel, control: ChannelStream, io: ChannelStream, *, spool: bool = False
    ) -> None:
        self.stdout = asyncio.StreamReader(WINDOW // 2)
        """Ends when the command itself has exited, even if a child of it holds the pipe."""

        self._channel = channel
        self._control = control
        self._io = io
        self._stdout = Clip()
        self._stderr = Clip()
        self._spools = (SpooledOutput(), SpooledOutput()) if spool else ()
        self._writing = asyncio.Lock()
        self._started = self._ended = time.monotonic()
        self._exited = asyncio.Event()
        channel.run_beside(self._receive_stdout()).add_done_callback(
            lambda task: self.stdout.feed_eof()
        )
        channel.run_beside(self._receive_stderr()).add_done_callback(
            lambda task: self._exited.set()
        )

    @property
    def stderr_tail(self) -> bytes:
        return bytes(self._stderr)[-STDERR_TAIL:]

    async def write(self, data: bytes) -> None:
        """Write to its stdin. What it has stopped reading is dropped."""
        async with self._writing:
            await self._io.write(data)
        self._channel.check()

    async def close_stdin(self) -> None:
        async with self._writing:
            self._io.end()

    async def wait(self) -> int:
        await self._exited.wait()
        return await self._channel.answer(self._control)

    async def kill(self) -> None:
        """Kill it and everything that it started, and return when they are dead."""
        await self._channel.ask("kill", tree=self._control.id)

    async def terminate(self) -> None:
        """Kill it alone, and return when it is dead. What it started runs on."""
        await self._channel.ask("terminate", tree=self._control.id)
        await self.wait()

    async def collect(self) -> Completed:
        """Read the rest of its output, and wait for it."""
        while data := await self.stdout.read(WINDOW):
            self._stdout.add(data)
            if self._spools:
                self._spools[0].add(data)
        exit_code = await self.wait()
        truncated = self._stdout.truncated or self._stderr.truncated
        return Completed(
            exit_code=exit_code,
            stdout=bytes(self._stdout),
            stderr=bytes(self._stderr),
            truncated=truncated,
            timed_out=False,
            duration=self._ended - self._started,
            spools=self._spools if truncated else (),
        )

    async def or_kill(self, work: Awaitable[T]) -> T:
        """Await `work`. If it fails or is cancelled, nothing of this process runs on."""
        try:
            return await work
        except BaseException:
            with suppress(ReevalError, TimeoutError):
                async with asyncio.timeout(3 * DEATH_TIMEOUT):
                    await self.kill()
            raise

    async def _receive_stdout(self) -> None:
        valve = _Valve()
        self.stdout.set_transport(valve)
        while data := await self._io.read():
            self.stdout.feed_data(data)
            await valve.is_open.wait()

    async def _receive_stderr(self) -> None:
        while data := await self._control.read():
            self._stderr.add(data)
            if self._spools:
                self._spools[1].add(data)
        self._ended = time.monotonic()
