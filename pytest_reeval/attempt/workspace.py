"""Commands and files in a sandbox: the part of `c` that a turn and a sealed sandbox have too."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack, overload

from pydantic import BeforeValidator, Field

from pytest_reeval.attempt.calls import Calls, on_engine
from pytest_reeval.attempt.evidence import ExecResult, Match
from pytest_reeval.attempt.matchers import Pattern, check_pattern, matches
from pytest_reeval.provision.site import Site
from pytest_reeval.sandbox.process import Completed, Process
from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import listing, one_line, tail
from pytest_reeval.spec.values import Duration, Flag, Text

if TYPE_CHECKING:
    from pytest_reeval.attempt.life import Life

__tracebackhide__ = True

StrPath = str | os.PathLike[str]
Seconds = float | str | timedelta


class _Options(TypedDict, total=False):
    timeout: Seconds | None
    retries: int
    interval: Seconds
    env: Mapping[str, str] | None
    cwd: StrPath | None
    stdin: str | bytes | None


class _Command(Declared):
    cmd: Text
    timeout: Duration | None
    retries: Annotated[int, Field(strict=True, ge=0), must("be a whole number from 0")]
    interval: Annotated[Duration | None, BeforeValidator(lambda value: value or None)]
    env: dict[str, str]
    stdin: Annotated[bytes, must("be text or bytes")]
    background: Flag


class Background:
    """A command that runs on until it ends, is killed, or the attempt is over."""

    def __init__(
        self, life: Life, command: str, process: Process, completed: asyncio.Task[Completed]
    ) -> None:
        self._life = life
        self._calls = life.calls
        self._command = command
        self._process = process
        self._completed = completed

    @on_engine
    async def wait(self) -> ExecResult:
        return _finish(self._life, self._command, await asyncio.shield(self._completed))

    @on_engine
    async def kill(self) -> ExecResult:
        """Kill it and all that it started, and give what it had printed."""
        await self._process.kill()
        return _finish(self._life, self._command, await asyncio.shield(self._completed))


class Workspace:
    """Paths are relative to the workspace, or start with `~/`."""

    _life: Life

    @property
    def _calls(self) -> Calls:
        return self._life.calls

    async def _site(self, path: str | None = None, *, command: str = "") -> Site:
        """The sandbox, in order to use one path of it or else to run anything there."""
        site = await self._life.site()
        if replay := self._life.replay:
            replay.check_access(site, path, command)
        return site

    @overload
    def exec(
        self, /, cmd: str, *, background: Literal[True], **options: Unpack[_Options]
    ) -> Coroutine[Any, Any, Background]: ...

    @overload
    def exec(
        self, /, cmd: str, *, background: Literal[False] = False, **options: Unpack[_Options]
    ) -> Coroutine[Any, Any, ExecResult]: ...

    @on_engine
    async def exec(
        self,
        cmd: str,
        *,
        timeout: Seconds | None = None,
        retries: int = 0,
        interval: Seconds = 1,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        stdin: str | bytes | None = None,
        background: bool = False,
    ) -> Any:
        """Run a shell command as the agent's user. Gives an `ExecResult`, or a `Background`."""
        given = {"cmd": cmd, "timeout": timeout, "retries": retries, "interval": interval}
        more = {"env": env or {}, "stdin": stdin or b"", "background": background}
        command = self._life.arguments(_Command, "exec()", given | more)
        if background and (retries or timeout):
            message = "exec() cannot retry or time a background command. Drop one or the other."
            raise ReevalError(Code.MISUSE, message)
        site = await self._site(command=cmd)
        variables, folder = site.check_env | command.env, _path(cwd or ".")
        if background:
            process = await site.sandbox.spawn(cmd, env=variables, cwd=folder)
            completed = self._life.beside(_feed_and_collect(process, command.stdin))
            return Background(self._life, cmd, process, completed)
        self._life.show_step(f"$ {cmd}")
        while True:
            with site.gateway.checking():
                done = await site.sandbox.exec(
                    cmd, env=variables, cwd=folder, stdin=command.stdin, timeout=command.timeout
                )
            result = _finish(self._life, cmd, done)
            if result.passed or (retries := retries - 1) < 0:
                return result
            await asyncio.sleep(command.interval or 0)

    @on_engine
    async def read_bytes(self, path: StrPath) -> bytes | None:
        return await self._read(path)

    @on_engine
    async def read_file(self, path: StrPath) -> str | None:
        """A file's text, or None if there is no such file."""
        data = await self._read(path)
        return None if data is None else data.decode(errors="replace")

    @on_engine
    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        """Put a file in place of whatever is there. It is in no diff until the agent changes it."""
        if not isinstance(data, str | bytes):
            message = f"write_file() takes text or bytes (got {type(data).__name__})."
            raise ReevalError(Code.MISUSE, message)
        content = data.encode(errors="surrogateescape") if isinstance(data, str) else data
        await (await self._site(".")).sandbox.write({_path(path): content})

    @on_engine
    async def has_file(self, path: StrPath, pattern: Pattern | None = None) -> Match:
        """The file exists now, and contains the string or matches the regular expression."""
        check_pattern("has_file", pattern)
        name, data = one_line(_path(path)), await self._read(path)
        if data is None:
            files = listing(
                "files that do exist", await (await self._site(".")).sandbox.list_files()
            )
            return Match(False, lambda: f"{name} does not exist\n{files}")
        text = data.decode(errors="replace")
        found = matches(pattern, text)
        state = "exists" if pattern is None else f"{'has' if found else 'lacks'} {pattern!r}"
        shown = f":\n{tail(text)}" if text.strip() else ", and is empty"
        return Match(found, lambda: f"{name} {state}{shown}")

    async def _read(self, path: StrPath) -> bytes | None:
        return await (await self._site(_path(path))).sandbox.read(_path(path))


class Sealed(Workspace):
    """A second sandbox, in which the agent has never been."""

    def __init__(self, life: Life, site: Site) -> None:
        self._life = life
        self._sealed = site

    async def _site(self, path: str | None = None, *, command: str = "") -> Site:
        return self._sealed

    def __repr__(self) -> str:
        return "<sealed sandbox>"


def _path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ReevalError(Code.MISUSE, f"a path must be text (got {one_line(repr(path), 80)}).")
    name = str(os.fspath(path))
    if ".." in name.split("/"):
        message = f'a path is inside the workspace or starts with ~/, without ".." (got {name!r}).'
        raise ReevalError(Code.MISUSE, message)
    return name


async def _feed_and_collect(process: Process, stdin: bytes) -> Completed:
    async def feed() -> None:
        await process.write(stdin)
        await process.close_stdin()

    return (await asyncio.gather(process.collect(), feed()))[0]


def _finish(life: Life, command: str, done: Completed) -> ExecResult:
    result = ExecResult(
        command=command,
        exit_code=done.exit_code,
        stdout=done.stdout.decode(errors="replace"),
        stderr=done.stderr.decode(errors="replace"),
        truncated=done.truncated,
        timed_out=done.timed_out,
        duration=done.duration,
    )
    life.journal.ran(result)
    return result
