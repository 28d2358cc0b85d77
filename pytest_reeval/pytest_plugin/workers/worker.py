"""A worker's end of its channel to the controller."""

from __future__ import annotations

import asyncio
import itertools
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest

from pytest_reeval.attempt.io_loop import IoLoop
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.plan.previous_run import PreviousRun
from pytest_reeval.plan.project import read_variables
from pytest_reeval.provision import engines
from pytest_reeval.pytest_plugin.collection.python_files import PythonFiles
from pytest_reeval.pytest_plugin.execution.signals import Signals
from pytest_reeval.pytest_plugin.reporting.client import Problems
from pytest_reeval.pytest_plugin.workers import consistency
from pytest_reeval.pytest_plugin.workers.heartbeat import BEAT, Heartbeat, cut
from pytest_reeval.pytest_plugin.workers.queries import QueryClient
from pytest_reeval.run.client import CoordinatorClient
from pytest_reeval.run.once import OnceRegistry, unwrap, wrap
from pytest_reeval.run.preflight import Findings
from pytest_reeval.run.snapshots import Snapshots
from pytest_reeval.sandbox.docker import cleanup

if TYPE_CHECKING:
    from pytest_reeval.pytest_plugin.collection.selection import Selection

NAME = "reeval-worker"
STOP = "stop"
_CLOSED = "closed"

Ask = Callable[..., Awaitable[Any]]


class WorkerReporterClient:
    def __init__(self, config: pytest.Config) -> None:
        self._input = config.workerinput  # type: ignore[attr-defined]
        self.is_apart: bool = self._input["reeval"]["apart"]
        if not self.is_apart:
            # They share their snapshots, and one may finish long before the rest.
            cleanup.hand_images_to(self._input["reeval"]["controller_pid"])
        self._snapshots = Snapshots()
        client = _SeatApart(self._ask, self._snapshots) if self.is_apart else _Seat(self._ask)
        self.client = cast(CoordinatorClient, client)
        self._config = config
        self._channel = self._input["reeval"]["channel"]
        self._queries = QueryClient(self._input["reeval"]["queries"])
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._signals: Signals | None = None
        self._line: Heartbeat | None = None
        self._is_cut_off = False

    @classmethod
    def of(cls, config: pytest.Config) -> WorkerReporterClient:
        if not config.pluginmanager.has_plugin(NAME):
            config.pluginmanager.register(cls(config), NAME)
        return cast(WorkerReporterClient, config.pluginmanager.get_plugin(NAME))

    @cached_property
    def io_loop(self) -> IoLoop:
        return IoLoop()

    def variables(self, root: Path) -> dict[str, str]:
        steering = self._queries.steering(self._on_controller(root)) if self.is_apart else {}
        return read_variables(root) | steering

    def earlier(self, root: Path, history: str) -> PreviousRun:
        return self._queries.earlier(self._on_controller(root), history)

    def open(self, selection: Selection, problems: Problems) -> None:
        greeting: dict[str, object] = {"problems": problems, "unasked": selection.unasked}
        if plan := selection.plan:
            plan.root = self._on_controller(Path(plan.root))
            greeting["plan"] = plan.model_dump_json()
            if self.is_apart:
                greeting["manifest"] = consistency.portray(self._config, selection)
            else:
                files = PythonFiles.of(self._config).contents
                greeting["checksums"] = {path: zlib.crc32(files[path]) for path in sorted(files)}
        self._channel.send(greeting)
        if plan:
            # A remote machine that shuts down is a lost worker, and no reason to stop the run.
            self._signals = Signals(self._config, heeds_sigterm=not self.is_apart)
            self._channel.setcallback(self._receive, endmarker=_CLOSED)

    async def agree(self, preflight: Awaitable[Findings]) -> list[str]:
        if not self.is_apart:
            return (await preflight)["notes"]
        return list(await self._ask("agree", await wrap(preflight)))

    def refuse(self, problems: Problems) -> None:
        self._tell("refuse", problems)

    def say(self, text: str) -> None:
        self._tell("say", text.encode(errors="replace").decode())

    def show_step(self, id: str, text: str) -> None:
        self._tell("show_step", id, text)

    def finish(self, record: bytes, files: dict[str, bytes], packed: Any) -> None:
        for report in packed:
            report["worker_id"] = self._input["workerid"]
        try:
            self.io_loop.run(self.client.finish(record, files, packed))
            if self.is_apart and engines.has_run_out():
                # Failing at once, it would go through the whole queue ahead of the others.
                self.io_loop.run(self._ask("resign"))
        except ReevalError:
            if not self._is_cut_off:
                raise

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._signals = None
        if "io_loop" in vars(self):
            self.io_loop.run(self.io_loop.finish_background_tasks())
            self.io_loop.run(self._snapshots.discard())
            self.io_loop.stop()
        self._tell("leave")
        if self._line:
            self._line.close()

    def _on_controller(self, path: Path) -> str:
        return consistency.on_controller(path, self._config)

    def _tell(self, method: str, *arguments: object) -> None:
        with suppress(OSError):
            self._send(None, method, arguments)

    async def _ask(self, method: str, *arguments: object) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, method, arguments)
            return unwrap(await answer)
        except OSError:
            self._is_cut_off = True
            raise ReevalError(Code.WORKER_LOST, "the worker lost its controller") from None
        finally:
            del self._answers[number]

    def _send(self, *message: object) -> None:
        if self._is_cut_off:
            raise BrokenPipeError
        self._channel.send(message)

    def _receive(self, message: Any) -> None:
        """On execnet's own thread."""
        if message == BEAT:
            self._line = self._line or Heartbeat(self._channel, self._give_up)
        elif message == _CLOSED:
            self._lose_controller()
        elif message == STOP:
            self._interrupt()
        else:
            number, result = message
            self._resolve(self._answers.get(number), result)

    def _give_up(self) -> None:
        self._lose_controller()
        cut(self._channel.gateway)

    def _lose_controller(self) -> None:
        self._is_cut_off = True
        self._interrupt()
        for answer in list(self._answers.values()):
            self._resolve(answer, BrokenPipeError())

    def _interrupt(self) -> None:
        if self._signals:
            self._signals.interrupt()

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


class _Seat:
    """Stands in for the `CoordinatorClient` that the controller keeps for this worker."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Ask:
        return partial(self._ask, method)


class _SeatApart(_Seat):
    """What this worker prepares is on its own disk and its own engine, and stays its own."""

    def __init__(self, ask: Ask, snapshots: Snapshots) -> None:
        super().__init__(ask)
        once_registry = OnceRegistry()
        self.claim, self.publish, self.keep = (
            once_registry.claim,
            once_registry.publish,
            snapshots.keep,
        )
