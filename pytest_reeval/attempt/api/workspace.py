"""Commands and files in a sandbox: the part of `c` that a turn and a sealed sandbox have too."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack, overload

from pydantic import BeforeValidator, Field

from pytest_reeval.attempt.api.matchers import Pattern, check_pattern, matches
from pytest_reeval.attempt.calls import Calls, on_io_loop
from pytest_reeval.attempt.cut_text import CutText
from pytest_reeval.attempt.evidence import ExecResult, Match, Printed
from pytest_reeval.attempt.steps import Kind, SandboxStep
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import listing, one_line, tail
from pytest_reeval.provision.content.secret_files import masked_content
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.sandbox.process import (
    MAX_SPOOL_SIZE,
    Completed,
    Process,
    SpooledOutput,
    feed_and_collect,
)
from pytest_reeval.sandbox.supervisor.clip import OUTPUT_LIMIT
from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.values import Duration, Flag, Text

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

__tracebackhide__ = True

StrPath = str | os.PathLike[str]
Seconds = float | str | timedelta

MAX_SEARCHED_HERE = 8 << 20
"""A larger file is searched in the sandbox."""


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
        self,
        state: AttemptState,
        command: str,
        process: Process,
        completed: asyncio.Task[Completed],
        *,
        sealed: bool = False,
    ) -> None:
        self._state = state
        self._calls = state.calls
        self._command = command
        self._process = process
        self._completed = completed
        self._is_sealed = sealed

    @on_io_loop
    async def wait(self) -> ExecResult:
        step = _begin(self._state, "wait", self._command, sealed=self._is_sealed)
        return _finish(self._state, step, await asyncio.shield(self._completed))

    @on_io_loop
    async def kill(self) -> ExecResult:
        """Kill it and all that it started, and give what it had printed."""
        step = _begin(self._state, "kill", self._command, sealed=self._is_sealed)
        await self._process.kill()
        return _finish(self._state, step, await asyncio.shield(self._completed))


class Workspace:
    """Paths are relative to the workspace, or start with `~/`."""

    _state: AttemptState
    _is_sealed = False

    @property
    def _calls(self) -> Calls:
        return self._state.calls

    async def _ready(self, path: str | None = None) -> ReadySandbox:
        """The sandbox. With a `path`, it is wanted in order to read that."""
        ready = await self._state.ready()
        if path and (replay := self._state.replay):
            replay.check_read(ready, path)
        return ready

    def _begin(self, kind: Kind, text: str, data: bytes = b"", **options: Any) -> SandboxStep:
        return _begin(self._state, kind, text, data, sealed=self._is_sealed, **options)

    @overload
    def exec(
        self, /, cmd: str, *, background: Literal[True], **options: Unpack[_Options]
    ) -> Coroutine[Any, Any, Background]: ...

    @overload
    def exec(
        self, /, cmd: str, *, background: Literal[False] = False, **options: Unpack[_Options]
    ) -> Coroutine[Any, Any, ExecResult]: ...

    @on_io_loop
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
        command = self._state.arguments(_Command, "exec()", given | more)
        if background and (retries or timeout):
            message = "exec() cannot retry or time a background command. Drop one or the other."
            raise ReevalError(Code.MISUSE, message)
        ready, folder = await self._ready(), _path(cwd or ".")
        variables = ready.check_env | command.env
        step = self._begin(
            "start" if background else "exec",
            cmd,
            command.stdin,
            env=command.env,
            cwd=folder,
            timeout=command.timeout,
            retries=retries,
            interval=command.interval or 0,
        )
        if background:
            process = await ready.sandbox.spawn(cmd, env=variables, cwd=folder, spool=True)
            completed = self._state.beside(feed_and_collect(process, command.stdin))
            return Background(self._state, cmd, process, completed, sealed=self._is_sealed)
        self._state.show_step(f"$ {cmd}")
        while True:
            with ready.proxy.checking():
                done = await ready.sandbox.exec(
                    cmd,
                    env=variables,
                    cwd=folder,
                    stdin=command.stdin,
                    timeout=command.timeout,
                    spool=True,
                )
            result = _finish(self._state, step, done)
            if result.passed or (retries := retries - 1) < 0:
                return result
            await asyncio.sleep(command.interval or 0)

    @on_io_loop
    async def read_bytes(self, path: StrPath) -> bytes | None:
        return await self._read(path)

    @on_io_loop
    async def read_file(self, path: StrPath) -> str | None:
        """A file's text, or None if there is no such file."""
        data = await self._read(path)
        return None if data is None else data.decode(errors="replace")

    @on_io_loop
    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        """Put a file in place of whatever is there. It is in no diff until the agent changes it."""
        if not isinstance(data, str | bytes):
            message = f"write_file() takes text or bytes (got {type(data).__name__})."
            raise ReevalError(Code.MISUSE, message)
        content = data.encode(errors="surrogateescape") if isinstance(data, str) else data
        ready = await self._ready()
        content = await masked_content(_path(path), content, ready.host)
        await ready.sandbox.write({_path(path): content})
        self._begin("write", _path(path), content)

    @on_io_loop
    async def has_file(self, path: StrPath, pattern: Pattern | None = None) -> Match:
        """The file exists now, and contains the string or matches the regular expression."""
        check_pattern("has_file", pattern)
        name, sandbox = _path(path), (await self._ready(_path(path))).sandbox
        ends = await sandbox.read_ends(name, MAX_SEARCHED_HERE)
        if not (ends and ends[1]):
            self._note_read(name, ends[0] if ends else None)
        if ends is None:
            files = listing("files that do exist", await sandbox.list_files())
            return Match(False, lambda: f"{one_line(name)} does not exist\n{files}")
        text, is_whole = _text(ends[0]), not ends[1]
        if is_whole or pattern is None:
            return _Search(name, pattern, text)
        return _found(await sandbox.search(name, pattern), name, pattern, text)

    @on_io_loop
    async def _search_if_large(self, path: str, pattern: Pattern | None) -> Match | None:
        """As `has_file`, without a BOM and CRLF. None if the file is missing, or can be read."""
        sandbox = (await self._ready(path)).sandbox
        ends = await sandbox.read_ends(path, 1 << 14)
        if ends is None or ends[1] < MAX_SEARCHED_HERE:
            return None
        found = pattern is None or await sandbox.search(path, pattern, plain=True)
        return _found(found, path, pattern, _text(ends[0]))

    async def _read(self, path: StrPath) -> bytes | None:
        content = await (await self._ready(_path(path))).sandbox.read(_path(path))
        self._note_read(_path(path), content)
        return content

    def _note_read(self, path: str, content: bytes | None) -> None:
        if not self._is_sealed:
            self._state.conversation.note_read(path, content)


class Sealed(Workspace):
    """A second sandbox, in which the agent has never been."""

    _is_sealed = True

    def __init__(self, state: AttemptState, ready: ReadySandbox) -> None:
        self._state = state
        self._sealed = ready

    async def _ready(self, path: str | None = None) -> ReadySandbox:
        return self._sealed

    def __repr__(self) -> str:
        return "<sealed sandbox>"


class _Search(Match):
    """It searches once it reaches the eval's thread, where the timeout can stop a slow pattern."""

    def __init__(self, path: str, pattern: Pattern | None, text: str) -> None:
        self._given: tuple[str, Pattern | None, str] | None = path, pattern, text

    def present(self) -> None:
        if self._given:
            (path, pattern, text), self._given = self._given, None
            found = _found(matches(pattern, text), path, pattern, text)
            super().__init__(found.passed, found.explain)
        super().present()


def _path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ReevalError(Code.MISUSE, f"a path must be text (got {one_line(repr(path), 80)}).")
    name = str(os.fspath(path))
    if ".." in name.split("/"):
        message = f'a path is inside the workspace or starts with ~/, without ".." (got {name!r}).'
        raise ReevalError(Code.MISUSE, message)
    return name


def _found(found: bool, path: str, pattern: Pattern | None, text: str) -> Match:
    state = "exists" if pattern is None else f"{'has' if found else 'lacks'} {pattern!r}"
    shown = f":\n{tail(text)}" if text.strip() else ", and is empty"
    return Match(found, lambda: f"{one_line(path)} {state}{shown}")


def _begin(
    state: AttemptState, kind: Kind, text: str, data: bytes = b"", **options: Any
) -> SandboxStep:
    step = SandboxStep(kind, text, len(state.conversation.turns), **options)
    step.give(data)
    state.trace_log.began(step)
    return step


def _finish(state: AttemptState, step: SandboxStep, done: Completed) -> ExecResult:
    def too_long() -> ReevalError:
        message = (
            f"`{one_line(step.text)}` printed over {MAX_SPOOL_SIZE >> 20} MiB, so a check cannot "
            "read it all. Pipe it through grep, or write it to a file and use has_file()."
        )
        return state.calls.note(ReevalError(Code.LIMIT_EXCEEDED, message))

    def printed(ends: bytes, spool: SpooledOutput | None) -> Printed:
        if spool is None or spool.size <= OUTPUT_LIMIT:
            return Printed(_text(ends))
        if not spool.is_past_limit:
            return Printed(_text(ends), lambda: _text(spool.read()))
        head, tail = _text(ends[: OUTPUT_LIMIT // 2]), _text(ends[-OUTPUT_LIMIT // 2 :])
        return Printed(_text(ends), lambda: CutText.of(head, "", tail, too_long))

    state.trace_log.ran(step, done)
    outputs = map(printed, (done.stdout, done.stderr), done.spools or (None, None))
    return ExecResult.of(step.text, done, *outputs)


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
