"""The `c` fixture."""

from __future__ import annotations

import asyncio
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_reeval.attempt.api.matchers import Matchers
from pytest_reeval.attempt.api.turn import Turn
from pytest_reeval.attempt.api.workspace import Background, Sealed, Seconds, Workspace
from pytest_reeval.attempt.calls import on_io_loop
from pytest_reeval.attempt.checks import MAX_LABEL, FailedElsewhere
from pytest_reeval.attempt.evidence import Evidence, Match, Verdict
from pytest_reeval.attempt.regrade.same_prompt import check_first_prompt
from pytest_reeval.attempt.steps import LISTENING
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line
from pytest_reeval.harness.base import Harness
from pytest_reeval.judge.evidence import NOT_GIVEN
from pytest_reeval.judge.options import FakeJudge, JudgeOptions
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.spec.declared import Declared
from pytest_reeval.spec.values import Duration

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

__tracebackhide__ = True

MAX_OBSERVATIONS = 1000
MAX_OBSERVATION_SIZE = 64 * 1024


class _Waiting(Declared):
    timeout: Duration


class ServedApp(Background):
    """An app that is listening in the sandbox."""

    port: int


@dataclass(frozen=True)
class Capture:
    """A screenshot, kept as `artifacts/<name>.png` in the attempt's folder."""

    name: str
    png: bytes = field(repr=False)


class Attempt(Matchers, Workspace):
    """One try of an agent at an eval's task, in a sandbox of its own."""

    def __init__(self, state: AttemptState) -> None:
        self._state = state

    @property
    def turns(self) -> list[Turn]:
        return list(self._state.conversation.turns)

    @property
    def _turns(self) -> Sequence[Turn]:
        return self.turns

    @property
    def cell(self) -> CellPlan:
        """Its `key`, `harness`, `environment`, `sandbox` and `role`."""
        return self._state.cell

    @property
    def n(self) -> int:
        """Which of the cell's runs this is, from 1."""
        return self._state.n

    @on_io_loop
    async def send(self, prompt: str, *, fresh: bool = False) -> Turn:
        """Take the next turn of the conversation or, if `fresh`, the first of a new one."""
        _require_text("send() needs a prompt", prompt)
        await self._check_inputs()
        state = self._state
        if state.run.earlier and not state.conversation.turns:
            await asyncio.to_thread(check_first_prompt, state, prompt)
        turn = await state.conversation.send(prompt, fresh=fresh)
        await self._check_inputs()
        return turn

    async def _check_inputs(self) -> None:
        files, id = self._state.run.project.files, self._state.planned.eval.id
        if files.opened.get(id):
            await asyncio.to_thread(files.check_unchanged, id)

    @on_io_loop
    async def judge(
        self,
        question: str,
        *,
        on: object = NOT_GIVEN,
        threshold: float | None = None,
        model: str | FakeJudge | Harness | None = None,
        state: Mapping[str, object] | None = None,
        artifacts: bool | str | Capture | Sequence[str | Capture] = False,
        provider_options: Mapping[str, object] | None = None,
    ) -> Verdict:
        """Ask a yes/no question about the latest turn, or about the turn or value `on`."""
        given = {"threshold": threshold, "model": model, "state": state}
        given["provider_options"] = provider_options
        stated = {name: value for name, value in given.items() if value is not None}
        options = self._state.arguments(JudgeOptions, "judge()", stated)
        wanted = [artifacts] if isinstance(artifacts, str | Capture) else artifacts
        names = wanted if isinstance(wanted, bool) else [getattr(c, "name", str(c)) for c in wanted]
        return await self._state.judging.judge(
            question, on, options.over(self.cell.options.judge), names
        )

    @on_io_loop
    async def seal(self, keep: Sequence[str], files: object = None) -> Sealed:
        """A fresh sandbox with the agent's changes under `keep` alone, then the hidden `files`."""
        from pytest_reeval.provision.seal import Sealing, seal

        state = self._state
        given = state.arguments(Sealing, "seal()", {"keep": keep, "files": files or {}})
        ready, spans = await state.ready(), state.conversation.spans
        with state.calls.clock.paused():
            hidden = state.run.project.files.hidden
            kept = {path: await hidden.kept(each, ready.host) for path, each in given.files.items()}
            given = given.model_copy(update={"files": kept})
            state.sandboxes.append(sealed := await seal(ready, spans, given))
        return Sealed(state, sealed)

    @on_io_loop
    async def serve(
        self, cmd: str, port: int | None = None, *, timeout: Seconds = "2m"
    ) -> ServedApp:
        """Start an app with `PORT` set, and wait until it listens there."""
        from pytest_reeval.provision.serve import serve

        _require_text("serve() needs a command", cmd)
        limit = self._state.arguments(_Waiting, "serve()", {"timeout": timeout}).timeout
        ready, step = await self._ready(), self._begin("serve", cmd)
        served = await serve(ready, cmd, port, timeout=limit)
        step.port, step.result = served.port, LISTENING
        server = ServedApp(self._state, cmd, served.process, served.completed)
        server.port = served.port
        return server

    @on_io_loop
    async def capture(
        self,
        /,
        server: ServedApp | int,
        name: str | None = None,
        path: str = "/",
        **options: object,
    ) -> Capture:
        """Take a screenshot. `options` are `viewport`, `full_page`, `wait` and `timeout`."""
        from pytest_reeval.provision.browser.capture import screenshot

        captures = self._state.captures
        name = name or re.sub(r"[^a-z0-9_]+", "-", str(path).lower()).strip("-")[:60] or "root"
        if not re.fullmatch(r"[a-z0-9_-]{1,100}", str(name)) or name in captures:
            message = f"capture() needs a name of its own, of a-z, 0-9, _ and - (got {name!r})."
            raise ReevalError(Code.MISUSE, message)
        port = server.port if isinstance(server, ServedApp) else server
        self._begin("capture", str(path))
        captures[name] = await screenshot(await self._ready(), port, path, **options)
        return Capture(name, captures[name])

    def soft(self) -> AbstractContextManager[None]:
        """Inside it, a failed assert is recorded and the eval goes on, to fail at its end."""
        return self._state.checks.softly()

    def check(self, value: object, label: str, *, where: str | None = None) -> bool:
        """A soft check of one value, from any code. `where` is its place, if not this call."""
        _require_text("check() needs a label", label)
        if inspect.iscoroutine(value) or asyncio.isfuture(value):
            message = f'the value of the check "{label}" was never awaited. Put await before it.'
            raise self._calls.never_awaited() or ReevalError(Code.NOT_AWAITED, message)
        passed = bool(value)
        failure: AssertionError | None = None
        if not passed and where:
            failure = FailedElsewhere(f"{label} ({where})")
        elif not passed:
            caller = sys._getframe(1)
            where = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
            failure = AssertionError(f"{label}\nc.check({one_line(repr(value))}) at {where}")
        evidence = [value] if isinstance(value, Evidence) else []
        self._state.checks.add(one_line(label, MAX_LABEL), failure, evidence, soft=True)
        return passed

    def observe(self, name: str, value: object) -> None:
        """Record a JSON value, which gates nothing."""
        _require_text("observe() needs a name", name)
        observations = self._state.observations
        try:
            text = json.dumps(value, allow_nan=False, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise ReevalError(Code.MISUSE, f'observe("{name}") takes JSON: {error}.') from None
        if len(text) > MAX_OBSERVATION_SIZE or len(observations.keys() | {name}) > MAX_OBSERVATIONS:
            limits = f"{MAX_OBSERVATIONS:,} values of {MAX_OBSERVATION_SIZE // 1024} KB each"
            raise ReevalError(Code.MISUSE, f'observe("{name}") is past the limit of {limits}.')
        observations[name] = json.loads(text)

    def __repr__(self) -> str:
        return f"<attempt {self._state.planned!r}>"


def _require_text(need: str, value: object) -> None:
    if not isinstance(value, str) or not value.strip():
        raise ReevalError(Code.MISUSE, f"{need} (got {one_line(repr(value), 80)}).")


def _plain(value: object) -> Any:
    if isinstance(value, Match):
        return value.passed
    raise TypeError(f"a {type(value).__name__} is not")
