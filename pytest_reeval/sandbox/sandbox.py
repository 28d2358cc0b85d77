"""The host's handle on one sandbox, whatever its backend."""

from __future__ import annotations

import asyncio
import dataclasses
import io
import marshal
import posixpath
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Literal, TypeVar, cast

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Trace
from pytest_reeval.common.text import one_line
from pytest_reeval.sandbox.bootstrap import MARSHAL_VERSION, supervisor_source
from pytest_reeval.sandbox.diff import Diff, FileChange, parse_diff, parse_mark, parse_path
from pytest_reeval.sandbox.process import MAX_SPOOL_SIZE, Completed, Process
from pytest_reeval.sandbox.supervisor.constants import (
    DONE,
    FOUND,
    MAY_BE_QUICK,
    QUICK_BYTES,
    REFUSED,
)
from pytest_reeval.sandbox.supervisor.multiplexer import WINDOW
from pytest_reeval.sandbox.transport.channel import Channel
from pytest_reeval.sandbox.transport.tunnel import Handler, Tunnels
from pytest_reeval.spec.backend import Backend, FreezableInstance, Instance, LaunchSpec
from pytest_reeval.spec.values import show_seconds

T = TypeVar("T")

Follow = Literal["none", "folders", "all"]
"""Which symlinks a write goes through. It replaces the others, and never leaves the sandbox."""

START_TIMEOUT = 120.0
MAX_ANSWER_SIZE = 256 << 20
"""The most that the host holds of one file or diff."""

MAX_ARCHIVE_SIZE = 2 << 30

MAX_ARGUMENT_SIZE = 128 << 10
"""Linux's own limit on one argument or variable."""

_IMAGES_REMEMBERED = 32
_bytecode: dict[str, bytes] = {}
"""The supervisor as each image compiled it, before any command ran. Only that image gets it."""


class Sandbox:
    """Every call raises SANDBOX_FAILED if the sandbox has died.

    A path is relative to the workspace, starts with "~/", or is absolute.
    """

    workspace: str
    home: str

    has_own_loopback: bool
    """False if its ports are the host's, and so are shared with other sandboxes."""

    def __init__(self, backend: Backend, instance: Instance, trace: Trace) -> None:
        self.unmarked: tuple[FileChange, ...] = ()
        """What changed between the last two marks, and is in neither.

        These are files of the workspace and, as "~/name", the names in the home folder.
        """

        self.ignored_names: frozenset[str] = frozenset()
        """The names that the rules in force ignore, as globs: `*.log`, or `dist` for `/dist/*`."""

        self._backend = backend
        self._instance = instance
        self._trace = trace
        self._channel = Channel(
            instance.reader, instance.writer, lambda *opened: self._tunnels.accept(*opened)
        )
        self._tunnels: Tunnels = Tunnels(self._channel)
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def start(
        cls, backend: Backend, spec: LaunchSpec | str, *, trace: Trace = lambda *_, **__: None
    ) -> Sandbox:
        """Launch a sandbox. An image's name stands for a spec that sets nothing else."""
        spec = LaunchSpec(spec) if isinstance(spec, str) else spec
        spec.check(backend.name, backend.launch_fields)
        started = time.monotonic()
        sandbox = cls(backend, await backend.launch_with(spec), trace)
        is_on_host_network = spec.network and backend.shares_host_network
        sandbox.has_own_loopback = backend.isolated and not is_on_host_network
        try:
            await sandbox._boot(spec.image)
        except BaseException:
            await sandbox.close()
            raise
        trace("container", f"{backend.name} started in {show_seconds(time.monotonic() - started)}")
        return sandbox

    async def _boot(self, image: str) -> None:
        self._instance.writer.write(supervisor_source(_bytecode.get(image, b"")))
        try:
            async with asyncio.timeout(START_TIMEOUT):
                hello = await self._channel.hello()
        except TimeoutError:
            message = f"the sandbox did not start within {show_seconds(START_TIMEOUT)}"
            raise ReevalError(Code.SANDBOX_FAILED, message) from None
        self.workspace, self.home, is_thawed, bytecode = self._parse(_parse_hello, hello)
        if bytecode:
            _bytecode[image] = bytecode
            if len(_bytecode) > _IMAGES_REMEMBERED:
                del _bytecode[next(iter(_bytecode))]
        if is_thawed:
            await self._call("after_thaw")

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] = {},
        cwd: str | None = None,
        stdin: bytes = b"",
        timeout: float | None = None,
        spool: bool = False,
    ) -> Completed:
        """Run a shell line or an argv. A timeout or a cancellation kills all that it started.

        With `spool`, the result also has the whole of an output that is cut.
        """
        process = self._start(command, env, cwd, MAX_SPOOL_SIZE if spool else 0, spool=spool)

        async def finish() -> Completed:
            try:
                async with asyncio.timeout(timeout):
                    return await feed_and_collect(process, stdin)
            except TimeoutError:
                if self._backend.is_silent:
                    message = "a command's time ran out while the engine was not answering"
                    raise ReevalError(Code.SANDBOX_FAILED, message) from None
                raise

        try:
            return await process.or_kill(finish())
        except TimeoutError:
            return dataclasses.replace(await process.collect(), timed_out=True)

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] = {},
        cwd: str | None = None,
        spool: bool = False,
    ) -> Process:
        return self._start(command, env, cwd, None, spool=spool)

    async def read(self, path: str) -> bytes | None:
        """A file's contents, or None if there is no plain file there that the agent could read."""
        output = await self._call("read", path=self._resolve(path))
        return output[len(FOUND) :] if output else None

    async def read_ends(self, path: str, limit: int) -> tuple[bytes, int] | None:
        """As `read`, but at most `limit` bytes, and how many are left out of their middle."""
        output = await self._call("read_ends", path=self._resolve(path), limit=limit)
        left_out, _, data = output.partition(FOUND)
        return (data, self._parse(int, left_out)) if output else None

    async def search(
        self, path: str, pattern: str | re.Pattern[str], *, plain: bool = False
    ) -> bool:
        """Whether a file of any size has a match. If `plain`, it is read without BOM and CRLF."""
        text, flags = (
            (pattern, None) if isinstance(pattern, str) else (pattern.pattern, pattern.flags)
        )
        stdin = marshal.dumps(str(text), MARSHAL_VERSION)
        answer = await self._call(
            "search", stdin, path=self._resolve(path), flags=flags, plain=plain
        )
        if answer not in (b"0", b"1"):
            why = one_line(answer.decode(errors="replace"))
            message = f"cannot search {one_line(path)}, as {why}. Look for a string, or use grep."
            raise ReevalError(Code.LIMIT_EXCEEDED, message)
        return answer == b"1"

    async def write(self, files: Mapping[str, bytes], follow: Follow = "none") -> None:
        """Make parents as needed, and replace whatever the agent has put in the way."""
        if files:
            resolved = {self._resolve(path): data for path, data in files.items()}
            await self._call("write", marshal.dumps(resolved, MARSHAL_VERSION), follow=follow)

    async def unpack(self, tar: Path | bytes, into: str = ".", follow: Follow = "none") -> None:
        await self._call("unpack", tar, into=self._resolve(into), follow=follow)

    async def list_files(self, limit: int = 1000) -> list[str]:
        """The workspace's files outside .git and dependency folders, the shallowest first."""
        output = await self._call("list_files", limit=limit)
        return [self._parse(parse_path, path) for path in output.split(b"\0")[:-1][:limit]]

    async def mark(self) -> str:
        """Record the workspace. A sandbox's first mark also fixes which files are ignored."""
        tree, self.ignored_names, self.unmarked = self._parse(parse_mark, await self._call("mark"))
        return tree

    async def empty_folders(self) -> list[str]:
        """Those that the last mark found, outside tools' folders."""
        output = await self._call("empty_folders")
        return [self._parse(parse_path, path) for path in output.split(b"/\0")[:-1]]

    async def diff(self, spans: Sequence[tuple[str, str]], *, whole: bool = False) -> Diff:
        """What changed within these (before, after) pairs of marks, and not between them.

        A `whole` patch has a higher limit, and shows even a large text file as text.
        """
        changed = [(before.encode(), after.encode()) for before, after in spans if before != after]
        if not changed:
            self._channel.check()
            return Diff()
        return self._parse(parse_diff, await self._call("diff", spans=changed, whole=whole))

    async def pack(self, paths: Sequence[str], into: IO[bytes], mark: str) -> None:
        """Write a tar of these paths of the workspace, as they were at `mark`."""
        wanted = {path.encode(errors="surrogateescape") for path in paths}
        stdin = marshal.dumps(wanted, MARSHAL_VERSION)
        await self._run("pack", stdin, into, MAX_ARCHIVE_SIZE, mark=mark.encode())

    async def pack_unmarked(self, changes: Sequence[FileChange], into: IO[bytes]) -> None:
        """Write a tar of files as these changes left them or, without a copy of that, as now."""
        versions = {
            each.path.encode(errors="surrogateescape"): each.versions[1].encode()
            for each in changes
        }
        stdin = marshal.dumps(versions, MARSHAL_VERSION)
        await self._run("pack_unmarked", stdin, into, MAX_ARCHIVE_SIZE)

    async def listen(self, handler: Handler, port: int = 0) -> int:
        """Open a loopback port in the sandbox, whose connections are handled on the host."""
        return await self._tunnels.listen(handler, port)

    async def connect(self, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connect to a loopback port in the sandbox. Raises `ConnectionRefusedError`."""
        if not 0 < port < 65536:
            raise ReevalError(Code.MISUSE, f"a port must be between 1 and 65535 (got {port})")
        return await self._tunnels.connect(port)

    async def has_orphans(self) -> bool:
        """Whether a process that a finished command left behind is still running."""
        return bool(await self._channel.ask("has_orphans"))

    async def freeze(self) -> str:
        """Keep the files as they are now, as an image. Give it to `Backend.discard` after use."""
        if not self._backend.has_snapshots:
            message = f"the {self._backend.name} sandbox cannot take snapshots"
            raise ReevalError(Code.UNSUPPORTED, message)
        await self._call("before_freeze")
        return await cast(FreezableInstance, self._instance).freeze()

    async def check_health(self) -> None:
        """Raises OUT_OF_MEMORY if any process so far was killed for memory, or OUT_OF_DISK."""
        kills, is_full = await asyncio.gather(self.oom_kills(), self._channel.ask("is_disk_full"))
        if kills:
            size = await self._channel.ask("memory_limit") >> 20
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

    async def oom_kills(self) -> int:
        """How many processes have been killed for memory so far."""
        return await self._channel.ask("oom_kills")

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await self._channel.close()
        await self._instance.stop()
        self._trace("teardown", "sandbox closed")

    def _start(
        self,
        command: str | Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
        clip_after: int | None,
        *,
        spool: bool,
    ) -> Process:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else [*map(str, command)]
        _check_command(argv, env)
        job = self._channel.request_job(
            "command",
            argv=argv,
            env=dict(env),
            cwd=self._resolve(cwd or "."),
            clip_after=clip_after,
        )
        return Process(self._channel, *job, spool=spool)

    async def _call(self, function: str, stdin: Path | bytes = b"", **arguments: object) -> bytes:
        """Run one of the supervisor's functions, and return what it prints."""
        if function in MAY_BE_QUICK and isinstance(stdin, bytes) and len(stdin) <= QUICK_BYTES:
            request = self._channel.request("quick", function=function, stdin=stdin, **arguments)
            await request.until(lambda: request.closed)
            if request.farewell.startswith(DONE):
                return request.farewell.removeprefix(DONE)
        output = io.BytesIO()
        await self._run(function, stdin, output, MAX_ANSWER_SIZE, **arguments)
        return output.getvalue()

    async def _run(
        self, function: str, stdin: Path | bytes, out: IO[bytes], limit: int, /, **arguments: object
    ) -> None:
        """Run one of them in a fork, and write what it prints, up to `limit` bytes, to `out`."""
        job = self._channel.request_job("function", function=function, **arguments)
        process = Process(self._channel, *job)
        await process.or_kill(_converse(process, stdin, out, limit))
        exit_code = await process.wait()
        if exit_code == 0:
            return
        reason = " ".join(process.stderr_tail.decode(errors="replace").split())[-500:]
        if exit_code == REFUSED:
            raise ReevalError(Code.MISUSE, reason)
        await self.check_health()
        reason = reason or f"exit code {exit_code}"
        raise ReevalError(Code.SANDBOX_FAILED, f"{function} failed in the sandbox: {reason}")

    def _resolve(self, path: str) -> str:
        if not path or "\0" in path:
            raise ReevalError(Code.MISUSE, f"a path cannot be empty or hold a NUL (got {path!r})")
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        return "/" + posixpath.normpath(posixpath.join(self.workspace, path)).lstrip("/")

    def _parse(self, parse: Callable[[bytes], T], output: bytes) -> T:
        try:
            return parse(output)
        except ValueError as error:
            raise self._channel.reject(str(error)) from None


def _parse_hello(hello: bytes) -> tuple[str, str, bool, bytes]:
    if not (parts := re.fullmatch(rb"(?s)(/[^\0]+)\0(/[^\0]+)\0(thawed)?(?:\0(.+))?", hello)):
        raise ValueError("a hello that cannot be read")
    return parts[1].decode(), parts[2].decode(), bool(parts[3]), parts[4] or b""


def _check_command(argv: list[str], env: Mapping[str, str]) -> None:
    if not argv or not argv[0]:
        raise ReevalError(Code.MISUSE, "a command cannot be empty")
    for name in env:
        if not name or "=" in name:
            raise ReevalError(Code.MISUSE, f"{name!r} cannot be the name of a variable")
    for text in (*argv, *(f"{name}={value}" for name, value in env.items())):
        if "\0" in text or len(text.encode(errors="replace")) >= MAX_ARGUMENT_SIZE:
            raise ReevalError(
                Code.MISUSE,
                f"a command, argument or variable must be under {MAX_ARGUMENT_SIZE >> 10} KiB and "
                "hold no NUL. Pass such text on stdin or in a file.",
            )


async def _feed(process: Process, stdin: Path | bytes) -> None:
    if isinstance(stdin, Path):
        with stdin.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, WINDOW):
                await process.write(chunk)
    else:
        await process.write(stdin)
    await process.close_stdin()


async def feed_and_collect(process: Process, stdin: bytes) -> Completed:
    if not stdin:
        await process.close_stdin()
        return await process.collect()
    # At once, since a process whose output is not read stops reading too.
    return (await asyncio.gather(process.collect(), _feed(process, stdin)))[0]


async def _converse(process: Process, stdin: Path | bytes, out: IO[bytes], limit: int) -> None:
    await _feed(process, stdin)
    while data := await process.stdout.read(WINDOW):
        out.write(data)
        if out.tell() > limit:
            raise ReevalError(
                Code.LIMIT_EXCEEDED,
                f"cannot take more than {limit >> 20:,} MiB out of the sandbox at once. "
                "Look at large files with has_file() or a command instead.",
            )
