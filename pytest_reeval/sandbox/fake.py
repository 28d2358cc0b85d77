"""A sandbox that is only a temporary folder on this machine."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from pytest_reeval.sandbox.blocking import call
from pytest_reeval.sandbox.bootstrap import supervisor_command
from pytest_reeval.spec.backend import Backend, ImageLayer, Instance
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.host import Host

PASSED_ON = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ")
"""The only variables of the host that a command sees."""

_EMPTY = "empty"
_REMOVE = 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
# A shell of its own removes the folder, so that this happens even if the host is killed.
_RUN_THEN_REMOVE = f'"$@"; {_REMOVE}'


class FakeSandbox(Backend):
    """No isolation: commands run as you, with your files and your network in reach."""

    kind: Literal["fake"] = "fake"

    isolated: ClassVar[bool] = False

    async def prepare(self, layers: Sequence[ImageLayer], host: Host) -> str:
        if layers:
            message = f"fake_sandbox() cannot install {layers[0].title}. Use docker()."
            raise ReevalError(Code.UNSUPPORTED, message)
        if not shutil.which("git"):
            raise ReevalError(Code.UNSUPPORTED, "fake_sandbox() needs git. Install it.")
        return _EMPTY

    async def launch(self, image: str, *, network: bool) -> Instance:
        folder = await _new_folder("sandbox", image)
        ours, theirs = socket.socketpair()
        # Not asyncio's subprocess, which can hang if it is cancelled as it starts.
        with theirs:
            process = subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    _RUN_THEN_REMOVE,
                    folder,
                    *supervisor_command(sys.executable, folder),
                ],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env={name: os.environ[name] for name in PASSED_ON if name in os.environ},
                cwd="/",
                start_new_session=True,
            )
        try:
            return _Folder(*await asyncio.open_connection(sock=ours), process, folder)
        except BaseException:
            ours.close()
            await call(process.wait)
            raise

    async def discard(self, image: str) -> None:
        if image != _EMPTY:
            await _remove(image)


@dataclass
class _Folder:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    process: subprocess.Popen[bytes]
    path: str

    async def freeze(self) -> str:
        return await _new_folder("frozen", self.path)

    async def stop(self) -> None:
        self.writer.transport.abort()
        await call(self.process.wait)


async def _new_folder(purpose: str, image: str) -> str:
    folder = os.path.realpath(tempfile.mkdtemp(prefix=f"reeval-{purpose}-"))
    try:
        if image != _EMPTY:
            await call(_copy, image, folder)
    except BaseException:
        await _remove(folder)
        raise
    return folder


def _copy(source: str, folder: str) -> None:
    copied = subprocess.run(["cp", "-RPp", f"{source}/.", folder], capture_output=True)
    if copied.returncode:
        reason = copied.stderr.decode(errors="replace").partition("\n")[0]
        raise ReevalError(Code.SANDBOX_FAILED, f"cannot copy the sandbox: {reason}")


async def _remove(folder: str) -> None:
    await call(subprocess.call, ["/bin/sh", "-c", _REMOVE, folder])
