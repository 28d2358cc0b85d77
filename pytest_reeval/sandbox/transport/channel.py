"""The host's end of the one stream into a sandbox. Nothing that comes out of it is trusted."""

from __future__ import annotations

import asyncio
import marshal
from collections.abc import Callable, Coroutine

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.bootstrap import MARSHAL_VERSION
from pytest_reeval.sandbox.supervisor.multiplexer import (
    MAX_PAYLOAD,
    WINDOW,
    ChannelStream,
    Multiplexer,
    ProtocolError,
)


class _Bell(asyncio.Event):
    def ring(self) -> None:
        self.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.clear()
            await self.wait()


class Channel:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        accept: Callable[[ChannelStream, bytes], None],
    ) -> None:
        """`accept` is called with each stream that the supervisor opens after its hello."""
        self._writer = writer
        self._accept = accept
        self._link = Multiplexer(1, self._write, self._on_open, _Bell)
        self._hello: bytes | None = None
        self._failure: str | None = None
        self._bell = _Bell()
        self._tasks: set[asyncio.Task[None]] = set()
        self.run_beside(self._read_forever(reader))

    async def hello(self) -> bytes:
        await self._bell.until(lambda: self._hello is not None or self._failure)
        self.check()
        return self._hello or b""

    def check(self) -> None:
        if self._failure:
            raise ReevalError(Code.SANDBOX_FAILED, self._failure)

    def reject(self, what: str) -> ReevalError:
        """Stop listening to a supervisor that makes no sense, and return the error to raise."""
        self._fail(f"the sandbox broke its protocol with {what}")
        return ReevalError(Code.SANDBOX_FAILED, str(self._failure))

    def request(self, name: str, /, **arguments: object) -> ChannelStream:
        self.check()
        return self._link.open(_encode(name, arguments))

    def request_job(self, name: str, /, **arguments: object) -> tuple[ChannelStream, ChannelStream]:
        """Returns the job's control stream and its stdio stream."""
        self.check()
        io = self._link.open()
        try:
            return self.request(name, io=io.id, **arguments), io
        except BaseException:
            io.close()
            raise

    async def ask(self, name: str, /, **arguments: object) -> int:
        return await self.answer(self.request(name, **arguments))

    async def answer(self, stream: ChannelStream) -> int:
        """Wait for the number that the supervisor closes a stream with."""
        await stream.until(lambda: stream.closed)
        if stream.farewell.isdigit() and len(stream.farewell) <= 20:
            return int(stream.farewell)
        raise self.reject("an answer that is no number")

    def run_beside(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        """Start a task that ends with the channel at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self._fail("the sandbox has been closed")
        # Lets tasks that have yet to start do so, and those that read a stream see its end.
        await asyncio.sleep(0)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _read_forever(self, reader: asyncio.StreamReader) -> None:
        reason = "its first process ended"
        try:
            while not self._failure and (data := await reader.read(MAX_PAYLOAD)):
                self._link.receive(data)
                # A supervisor that gives credit and reads nothing would fill the host's memory.
                # Waiting any sooner would deadlock with an engine that relays one way at a time.
                allowed = (len(self._link.streams) + 8) * WINDOW
                if self._writer.transport.get_write_buffer_size() > allowed:
                    await self._writer.drain()
        except ProtocolError as error:
            self.reject(str(error))
        except OSError as error:
            reason = str(error)
        self._fail(f"the sandbox {'did not start' if self._hello is None else 'died'}: {reason}")

    def _on_open(self, stream: ChannelStream, greeting: bytes) -> None:
        if self._hello is None:
            self._hello = greeting
            self._bell.ring()
        else:
            self._accept(stream, greeting)

    def _write(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        self._bell.ring()
        for stream in list(self._link.streams.values()):
            stream.forget()


def _encode(name: str, arguments: dict[str, object]) -> bytes:
    greeting = marshal.dumps((name, arguments), MARSHAL_VERSION)
    if len(greeting) > MAX_PAYLOAD:
        raise ReevalError(
            Code.MISUSE,
            f"a command and its variables must fit in {MAX_PAYLOAD >> 10} KiB. "
            "Pass long text on stdin or in a file.",
        )
    return greeting
