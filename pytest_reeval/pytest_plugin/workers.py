"""Both ends of the channel between xdist's controller and each worker. They share no files."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

import pytest

from pytest_reeval.attempt.engine import Engine
from pytest_reeval.pytest_plugin.director import Director, Problems
from pytest_reeval.pytest_plugin.signals import Signals
from pytest_reeval.results.record import AttemptRecord, Problem
from pytest_reeval.run.brief import Brief
from pytest_reeval.run.once import unwrap, wrap
from pytest_reeval.run.seat import Seat
from pytest_reeval.spec.errors import Code, ReevalError

NAME = "reeval-workers"
STOP = "stop"

STOP_TIMEOUT = 10.0
"""How long interrupted workers get to hand in what they were running."""


class Workers:
    """The controller's end."""

    def __init__(self, config: pytest.Config) -> None:
        self._director = Director.of(config)
        self._channels: list[Any] = []
        self._answering: dict[asyncio.Task[None], Seat] = {}

    @classmethod
    def of(cls, config: pytest.Config) -> Workers:
        if not config.pluginmanager.has_plugin(NAME):
            config.pluginmanager.register(cls(config), NAME)
        return cast(Workers, config.pluginmanager.get_plugin(NAME))

    def greet(self, node: Any, channel: Any, greeting: dict[str, Any]) -> None:
        director = self._director
        is_first = greeting["brief"] and not director.coordinator
        brief = Brief.model_validate_json(greeting["brief"]) if is_first else None
        director.open(brief, greeting["problems"], greeting["unasked"])
        if director.coordinator:
            seat, loop = Seat(director.coordinator, director.held), director.engine.loop
            self._channels.append(channel)

            def receive(message: Any) -> None:
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(self._dispatch, node, channel, seat, message)

            channel.setcallback(receive, endmarker=(None, "leave", ()))

    def _dispatch(self, node: Any, channel: Any, seat: Seat, message: Any) -> None:
        number, method, arguments = message
        if method in ("refuse", "say", "show_step"):
            getattr(self._director, method)(*arguments)
            return

        async def answer() -> None:
            result = await wrap(getattr(seat, method)(*arguments))
            self._director.announce(partial(_log, node))
            if number:
                with suppress(OSError):
                    channel.send((number, result))

        task = asyncio.ensure_future(answer())
        self._answering[task] = seat
        task.add_done_callback(self._answering.pop)
        if method == "leave":
            # What it was waiting for must not be granted to a worker that is gone.
            for other, owner in list(self._answering.items()):
                if owner is seat and other is not task:
                    other.cancel()

    def stop(self) -> None:
        """After an interruption, have the workers destroy their sandboxes and hand them in."""
        coordinator = self._director.coordinator
        if not coordinator or not coordinator.halted:
            return
        for channel in self._channels:
            with suppress(OSError):
                channel.send((STOP, None))
        deadline = time.monotonic() + STOP_TIMEOUT
        while coordinator.running and time.monotonic() < deadline:
            time.sleep(0.02)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        director = self._director
        coordinator = director.coordinator
        if not coordinator or crashitem not in coordinator.brief.slots:
            return
        message = str(report.longrepr)
        report.when, report.longrepr = "setup", f"infra error: {message}"
        report.reeval_infra_error = True  # type: ignore[attr-defined]
        _, cell, n = coordinator.brief.slots[crashitem]
        problem = Problem(kind="infra", message=message, code=Code.WORKER_LOST.name)
        lost = AttemptRecord(id=crashitem, cell=cell, n=n, outcome="infra_error", error=problem)

        async def enter() -> None:
            await coordinator.begin(())
            await coordinator.finish(lost, {})
            director.announce(partial(_log, report.node))

        director.engine.run(enter())


def _log(node: Any, reports: list[pytest.TestReport]) -> None:
    """Queue reports as if the worker had just sent them, for the controller's main thread."""
    where = {"nodeid": reports[0].nodeid, "location": reports[0].location}
    node.notify_inproc("logstart", node=node, **where)
    for report in reports:
        node.notify_inproc("testreport", node=node, rep=report)
    node.notify_inproc("logfinish", node=node, **where)


class WorkerLink:
    """A worker's end. It also stands in for the worker's `Seat`."""

    def __init__(self, config: pytest.Config) -> None:
        self.seat = cast(Seat, _RemoteSeat(self._ask))
        self._config = config
        self._channel = config.workerinput["reeval"]["channel"]  # type: ignore[attr-defined]
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._signals: Signals | None = None
        self._is_cut_off = False
        config.pluginmanager.register(self)

    @cached_property
    def engine(self) -> Engine:
        return Engine()

    def open(self, brief: Brief | None, problems: Problems, unasked: int) -> None:
        greeting = {"problems": problems, "unasked": unasked}
        self._channel.send(greeting | {"brief": brief and brief.model_dump_json()})
        if brief:
            self._signals = Signals(self._config)
            self._channel.setcallback(self._receive, endmarker=(None, None))

    def refuse(self, problems: Problems) -> None:
        self._tell("refuse", problems)

    def say(self, text: str) -> None:
        self._tell("say", text.encode(errors="replace").decode())

    def show_step(self, id: str, text: str) -> None:
        self._tell("show_step", id, text)

    def finish(self, record: bytes, files: dict[str, bytes], packed: Any) -> None:
        for report in packed:
            report["worker_id"] = self._config.workerinput["workerid"]  # type: ignore[attr-defined]
        try:
            self.engine.run(self.seat.finish(record, files, packed))
        except ReevalError:
            if not self._is_cut_off:
                raise

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._signals = None
        if "engine" in vars(self):
            self.engine.stop()

    def _tell(self, method: str, *arguments: object) -> None:
        with suppress(OSError):
            self._channel.send((None, method, arguments))

    async def _ask(self, method: str, *arguments: object) -> object:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            self._channel.send((number, method, arguments))
            return unwrap(await answer)
        except OSError:
            self._is_cut_off = True
            raise ReevalError(Code.WORKER_LOST, "the worker lost its controller") from None
        finally:
            del self._answers[number]

    def _receive(self, message: tuple[Any, Any]) -> None:
        """On execnet's own thread."""
        subject, content = message
        if isinstance(subject, int):
            self._resolve(self._answers.get(subject), content)
        else:
            if self._signals:
                self._signals.interrupt()
            for answer in list(self._answers.values()) if subject is None else ():
                self._resolve(answer, OSError())

    def _resolve(self, answer: asyncio.Future[Any] | None, content: object) -> None:
        def resolve() -> None:
            if not answer or answer.done():
                return
            if isinstance(content, OSError):
                answer.set_exception(content)
            else:
                answer.set_result(content)

        if answer:
            with suppress(RuntimeError):
                answer.get_loop().call_soon_threadsafe(resolve)


class _RemoteSeat:
    def __init__(self, ask: Callable[..., Awaitable[object]]) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Callable[..., Awaitable[object]]:
        return partial(self._ask, method)
