"""A sandbox that is only a temporary folder on this machine."""

from __future__ import annotations

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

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
        async with _new_folder("sandbox") as folder:
            if image != _EMPTY:
                await _copy(image, folder)
            process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _RUN_THEN_REMOVE, folder),
                *supervisor_command(sys.executable, folder),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={name: os.environ[name] for name in PASSED_ON if name in os.environ},
                cwd="/",
                start_new_session=True,
            )
        assert process.stdout
        assert process.stdin
        return _Folder(process.stdout, process.stdin, process, folder)

    async def discard(self, image: str) -> None:
        if image != _EMPTY:
            await _remove(image)


@dataclass
class _Folder:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    process: asyncio.subprocess.Process
    path: str

    async def freeze(self) -> str:
        async with _new_folder("frozen") as folder:
            await _copy(self.path, folder)
        return folder

    async def stop(self) -> None:
        self.writer.close()
        while await self.reader.read(1 << 16):
            pass
        await self.process.wait()


@asynccontextmanager
async def _new_folder(purpose: str) -> AsyncIterator[str]:
    """A folder that is kept unless the block fails."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix=f"reeval-{purpose}-"))
    try:
        yield folder
    except BaseException:
        await _remove(folder)
        raise


async def _copy(source: str, folder: str) -> None:
    copying = await asyncio.create_subprocess_exec(
        "cp", "-RPp", f"{source}/.", folder, stderr=asyncio.subprocess.PIPE
    )
    try:
        _, complaint = await copying.communicate()
    finally:
        await copying.wait()
    if copying.returncode:
        reason = complaint.decode(errors="replace").partition("\n")[0]
        raise ReevalError(Code.SANDBOX_FAILED, f"cannot copy the sandbox: {reason}")


async def _remove(folder: str) -> None:
    await (await asyncio.create_subprocess_exec("/bin/sh", "-c", _REMOVE, folder)).wait()
