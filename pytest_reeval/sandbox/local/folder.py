"""A supervisor that is a process of this machine, with its files in a temporary folder."""

from __future__ import annotations

import asyncio
import marshal
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from pytest_reeval.sandbox.blocking import call
from pytest_reeval.sandbox.local import fork_server, shells
from pytest_reeval.sandbox.supervisor.multiplexer import WINDOW


class Folder:
    """A new folder, which is empty or a copy of `frozen`."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        as_image: Callable[[str], str],
    ) -> None:
        self.reader = reader
        self.writer = writer
        self.path = ""
        self._as_image = as_image
        self._shell: subprocess.Popen[bytes] | None = None

    @classmethod
    async def launch(
        cls,
        frozen: str | None,
        command: Callable[[str], Sequence[str]],
        env: Mapping[str, str],
        as_image: Callable[[str], str] = str,
    ) -> Folder:
        """Run `command(path)`, which starts a supervisor."""
        async with cls._starting(as_image) as (folder, stdio):
            folder.path = path = shells.new_folder("reeval-sandbox-")
            await folder._fill(frozen)
            folder._shell = shells.run_then_remove(command(path), path, stdio, env)
        return folder

    @classmethod
    async def fork(cls, frozen: str | None, env: Mapping[str, str]) -> Folder:
        """Have the nursery fork a supervisor, which nothing isolates."""
        async with cls._starting(str) as (folder, stdio):
            await call(folder._ask_fork_server, stdio)
            await folder._fill(frozen)
            folder.writer.write(marshal.dumps((folder.path, dict(env))))
        return folder

    async def freeze(self) -> str:
        frozen = shells.new_folder("reeval-frozen-")
        try:
            await call(shells.remove_after_owner, frozen)
            await call(shells.copy, self.path, frozen)
        except BaseException:
            await remove(frozen)
            raise
        return self._as_image(frozen)

    async def stop(self) -> None:
        try:
            with suppress(OSError):
                self.writer.write_eof()
                # The other end is closed once the processes and the folder are gone.
                while await self.reader.read(WINDOW):
                    pass
        finally:
            self.writer.transport.abort()
        if self._shell:
            await call(self._shell.wait)
        if os.path.exists(self.path):  # Its supervisor was killed, or never started.
            await remove(self.path)

    @classmethod
    @asynccontextmanager
    async def _starting(
        cls, as_image: Callable[[str], str]
    ) -> AsyncIterator[tuple[Folder, socket.socket]]:
        ours, theirs = socket.socketpair()
        with theirs:
            folder = cls(*await asyncio.open_connection(sock=ours), as_image)
            try:
                yield folder, theirs
            except BaseException:
                theirs.close()
                await folder.stop()
                raise

    def _ask_fork_server(self, stdio: socket.socket) -> None:
        self.path = fork_server.fork(
            stdio
        )  # Not returned, since a cancelled call drops its result.

    async def _fill(self, frozen: str | None) -> None:
        if frozen:
            await call(shells.copy, frozen, self.path)


async def remove(path: str) -> None:
    await call(shells.remove, path)
