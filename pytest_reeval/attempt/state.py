"""One attempt, from its admission to the closing of its sandboxes."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

from pytest_reeval.attempt import blame, checks
from pytest_reeval.attempt.api.context import Attempt
from pytest_reeval.attempt.api.matchers import show_calls
from pytest_reeval.attempt.calls import Calls, TimedOut
from pytest_reeval.attempt.conversation import AttemptTurns
from pytest_reeval.attempt.io_loop import GRACE
from pytest_reeval.attempt.judging import Judging
from pytest_reeval.attempt.regrade.replay import Replay
from pytest_reeval.attempt.regrade.resumed import ResumedReplay
from pytest_reeval.attempt.run_context import RunContext
from pytest_reeval.attempt.trace_log import TraceLog
from pytest_reeval.attempt.tracebacks import Traceback
from pytest_reeval.attempt.watchdog import Watchdog
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Phase
from pytest_reeval.common.text import one_line
from pytest_reeval.harness.activity import tool_calls
from pytest_reeval.models.meter import Meter
from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.provision.prepare import Prepared, prepare
from pytest_reeval.provision.problems import arguments_of
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.results.record import Skip
from pytest_reeval.sandbox.docker import health
from pytest_reeval.spec.declared import Declared

__tracebackhide__ = True

T = TypeVar("T")
D = TypeVar("D", bound=Declared)


class AttemptState:
    def __init__(
        self,
        id: str,
        planned: PlannedAttempt,
        run: RunContext,
        loop: asyncio.AbstractEventLoop,
        refused: AttemptState | None = None,
    ) -> None:
        """`loop` is pytest's, on which the eval's body and fixtures run.

        `refused` is this attempt's try at its stored work, which has just been given up.
        """
        assert planned.cell
        self.id = id
        self.planned = planned
        self.cell = planned.cell
        self.n = planned.n
        self.run = run
        self.started_at: datetime | None = None
        self.duration: float | None = None
        self.skip: Skip | None = None
        self.has_timed_out = False
        self.has_body_ended = False
        self.seconds_suspended = 0.0
        self.prepared: Prepared | None = None
        self.sandboxes: list[ReadySandbox] = []
        self.captures: dict[str, bytes] = {}
        self.observations: dict[str, Any] = {}

        self.trace_log = TraceLog(run.project.config.debug.trace_buffer_mb * 2**20, self._echo)
        self.trace = self.trace_log.trace
        self.calls = Calls(run.io_loop, self.cell.options.timeout)
        self.checks = checks.Checks(self.calls, self.trace)
        self.agent_meter = Meter(
            run.coordinator, run.project.config.prices, attempt=id, is_agent=True
        )
        self.judge_meter = Meter(run.coordinator, run.project.config.prices, attempt=id)
        self.judge_meter.calls += refused.judge_meter.calls if refused else ()
        self.replay = None if refused else self._replay()
        self.conversation = AttemptTurns(self)
        self.judging = Judging(self)
        self.c = Attempt(self)

        self._opening: asyncio.Task[ReadySandbox] | None = None
        self._tasks: list[asyncio.Task[Any]] = []
        self._body: asyncio.Task[Any] | None = None
        self._watchdog = Watchdog(self.calls)
        self._loop = loop
        self._loop_answered = True
        self._zero = time.monotonic()
        self._suspended_before = run.io_loop.loop.seconds_suspended

    def _replay(self) -> Replay | None:
        earlier = self.run.earlier
        if earlier and not earlier.resumes:
            return Replay(self, earlier.stored, earlier.attempts[self.planned.key])
        if earlier and (work := earlier.work(self.planned)):
            replay = ResumedReplay(self, earlier.stored, work)
            self.calls.before_call = replay.before_call
            return replay
        return None

    @property
    def body_coroutine(self) -> object:
        return self._body and self._body.get_coro()

    async def run_body(self, body: Callable[[], Awaitable[object]]) -> BaseException | None:
        """Run an eval's body in the caller's task, and return what it raised."""
        checks.current.set(weakref.ref(self.checks))
        self._body = asyncio.current_task()
        raised: BaseException | None = None
        try:
            await self.calls.call("start", self.ready)
            with self._watchdog.watching():
                await body()
        except KeyboardInterrupt as error:
            is_agents = self.started_at and Traceback(error).has_code_newer_than(self.started_at)
            if health.hurry.is_set() or not is_agents:
                raise
            raised = RuntimeError("it tried to end the run").with_traceback(error.__traceback__)
        except BaseException as error:
            raised = error
        finally:
            self._body, self.has_body_ended = None, True
        # A cancellation that the watchdog sent just as the body ended is still to come.
        while True:
            with suppress(asyncio.CancelledError):
                return await self.run.io_loop.call(self._wind_down(raised))

    async def ready(self) -> ReadySandbox:
        """The attempt's sandbox, which is opened by whatever needs it first."""
        self._opening = self._opening or self.beside(self._open())
        return await asyncio.shield(self._opening)

    def beside(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something on the engine until the attempt is over."""
        self._tasks.append(task := asyncio.create_task(work))
        return task

    def arguments(self, model: type[D], call: str, given: Mapping[str, object]) -> D:
        return arguments_of(call, model, given, self.planned.eval.folder)

    async def close(self) -> None:
        self.duration = time.monotonic() - self._zero
        await self.calls.cancel_all()
        await self.conversation.diffs.close()
        self.run.io_loop.in_background(self._close())

    async def _open(self) -> ReadySandbox:
        run, recipe = self.run, self.cell.recipe
        if skip := await run.coordinator.admit(self.id, not isinstance(self.replay, ResumedReplay)):
            self.skip = Skip.model_validate(skip)
            raise ReevalError(Code.BUDGET_SPENT, self.skip.reason)
        self.started_at, self._zero = datetime.now(UTC), time.monotonic()
        self.trace("plan", f"{self.planned.eval.id} on {self.cell.key}, run {self.n}")
        try:
            if run.fault:
                raise run.fault
            self.prepared = await prepare(recipe, run.host)
        except ReevalError as error:
            # Preflight has told it in full, and only this attempt's sandbox is at fault.
            self.calls.fault = ReevalError(error.code, error.message.partition("\n")[0])
            raise self.calls.fault from None
        if self.replay:
            self.replay.check_start(self.prepared.digest)
        ready = await ReadySandbox.open(
            recipe,
            run.host,
            meter=self.agent_meter,
            trace=self.trace,
            log=self.trace_log.setup_log.append,
            keep=lambda image: run.coordinator.keep(recipe.backend.model_dump(mode="json"), image),
            turn=run.case_numbers.get(self.planned.eval, 0) + self.n - 1,
        )
        self.sandboxes.append(ready)
        self.beside(self._watch())
        return ready

    async def _watch(self) -> None:
        while True:
            await self.calls.clock.run_out(self._is_held_up, self._seconds_lost)
            if not self.calls.timeout and (fault := blame.timeout_fault(self)):
                self.calls.note(fault)
            self.calls.expire()
            self._watchdog.cancel()
            # Again and again, for a body that swallows its cancellation.
            await asyncio.sleep(1)

    def _seconds_lost(self) -> float:
        return self.agent_meter.seconds_lost + self.judge_meter.seconds_lost

    def _is_held_up(self) -> bool:
        """Whether its engine is silent, or it waits only for pytest's loop, which is blocked."""
        if any(ready.backend.is_silent for ready in self.sandboxes):
            return True
        if self.calls.running:
            return False
        if self._loop_answered:
            self._loop_answered = False
            self._loop.call_soon_threadsafe(setattr, self, "_loop_answered", True)
            return False
        return not self._watchdog.is_blocking()

    async def _wind_down(self, raised: BaseException | None) -> BaseException | None:
        calls = self.calls
        self.seconds_suspended = self.run.io_loop.loop.seconds_suspended - self._suspended_before
        if calls.timeout:
            self.has_timed_out = True
            where = raised.__traceback__ if raised else None
            raised = TimedOut(*calls.timeout.args).with_traceback(where)
        elif raised is None and (left := calls.running):
            message = f"the eval ended while its {left[0]}() was still running. Await it."
            raised = ReevalError(Code.NOT_AWAITED, message)
        await calls.cancel_all()
        if isinstance(raised, TimedOut) and (turns := self.conversation.turns):
            made = tool_calls(turns[-1].transcript)
            raised.add_note(f"\nThe last turn's last {show_calls(made[-5:])}")
        # What fixtures do in their teardown has a timeout of its own.
        calls.clock.restart()
        calls.timeout = None
        try:
            async with asyncio.timeout(GRACE):
                for ready in self.sandboxes:
                    await ready.sandbox.check_health()
        except TimeoutError:
            calls.note(ReevalError(Code.SANDBOX_FAILED, "the sandbox stopped answering"))
        except ReevalError as error:
            # Whatever else went wrong may have come of this.
            calls.fault = error
        if self.replay:
            await self.replay.verify(raised)
        if self.agent_meter.calls:
            with suppress(ReevalError):
                await self.run.coordinator.end(self.id, not calls.fault)
        return raised

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(ready.close() for ready in self.sandboxes), return_exceptions=True)

    def show_step(self, step: str) -> None:
        self.run.show_step(self.id, one_line(self.run.redactor.text(step)))

    def _echo(self, phase: Phase, message: str, payload: str | None) -> None:
        if payload is None:
            self.show_step(message)
        if self.run.verbosity >= (1 if payload is None else 2):
            text = one_line(self.run.redactor.text(f"{message} {payload or ''}"), 400)
            name = self.id.partition("::")[2]
            self.run.host.say(f"{time.strftime('%X')} {name} {phase:<9} {text}")
