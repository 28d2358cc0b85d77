"""A supervisor that is a process of this machine, with its files in a temporary folder.

Shells of their own remove the folders, so that this happens even if the host is killed.
"""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pytest_reeval.sandbox import leftovers
from pytest_reeval.sandbox.blocking import call
from pytest_reeval.spec.errors import Code, ReevalError

_REMOVE = 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
_RUN_THEN_REMOVE = f'"$@"; {_REMOVE}'
_REMOVE_AFTER_OWNER = f'(while [ -d "$0" ] && kill -0 "$1"; do sleep 1; done; {_REMOVE}) &'
# The echo fails if the host has died during the copy.
_COPY = f'trap "" PIPE; cp -RPp "$1/." "$0" && echo || {{ {_REMOVE}; exit 1; }}'


@dataclass
class Folder:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    process: subprocess.Popen[bytes]
    path: str
    as_image: Callable[[str], str]

    @classmethod
    async def launch(
        cls,
        frozen: str | None,
        command: Callable[[str], Sequence[str]],
        env: Mapping[str, str],
        as_image: Callable[[str], str] = str,
    ) -> Folder:
        """Run `command(path)` on a new folder, which is empty or a copy of `frozen`."""
        path = _new_folder("sandbox")
        ours, theirs = socket.socketpair()
        try:
            if frozen:
                await call(_copy, frozen, path)
            # Not asyncio's subprocess, which can hang if it is cancelled as it starts.
            process = subprocess.Popen(
                ["/bin/sh", "-c", _RUN_THEN_REMOVE, path, *command(path)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=env,
                cwd="/",
                start_new_session=True,
            )
        except BaseException:
            ours.close()
            await remove(path)
            raise
        finally:
            theirs.close()
        try:
            return cls(*await asyncio.open_connection(sock=ours), process, path, as_image)
        except BaseException:
            ours.close()
            await call(process.wait)
            raise

    async def freeze(self) -> str:
        frozen = _new_folder("frozen")
        try:
            await call(_remove_after_owner, frozen)
            await call(_copy, self.path, frozen)
        except BaseException:
            await remove(frozen)
            raise
        return self.as_image(frozen)

    async def stop(self) -> None:
        self.writer.transport.abort()
        await call(self.process.wait)


async def remove(path: str) -> None:
    await call(subprocess.call, ["/bin/sh", "-c", _REMOVE, path])


def _new_folder(purpose: str) -> str:
    return os.path.realpath(tempfile.mkdtemp(prefix=f"reeval-{purpose}-"))


def _copy(source: str, path: str) -> None:
    copied = subprocess.run(
        ["/bin/sh", "-c", _COPY, path, source], capture_output=True, start_new_session=True
    )
    if copied.returncode:
        reason = copied.stderr.decode(errors="replace").partition("\n")[0]
        raise ReevalError(Code.SANDBOX_FAILED, f"cannot copy the sandbox: {reason}")


def _remove_after_owner(path: str) -> None:
    subprocess.run(
        ["/bin/sh", "-c", _REMOVE_AFTER_OWNER, path, str(leftovers.image_owner_pid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
