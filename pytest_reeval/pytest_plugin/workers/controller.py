"""The controller's end of its channel to each worker."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import shown
from pytest_reeval.pytest_plugin.reporting.client import Problems
from pytest_reeval.pytest_plugin.reporting.reporter import ReporterPlugin
from pytest_reeval.pytest_plugin.workers import consistency
from pytest_reeval.pytest_plugin.workers.heartbeat import BEAT, Heartbeat, cut
from pytest_reeval.pytest_plugin.workers.recovery import DESERTED, WorkerRecovery
from pytest_reeval.pytest_plugin.workers.worker import STOP
from pytest_reeval.results.record import AttemptRecord, Problem
from pytest_reeval.run.barrier import PreflightBarrier
from pytest_reeval.run.client import CoordinatorClient
from pytest_reeval.run.once import Result, wrap
from pytest_reeval.run.run_plan import RunPlan

NAME = "reeval-workers"

STOP_TIMEOUT = 10.0
"""How long interrupted workers get to hand in what they were running."""

_LEAVE = (None, "leave", ())


@dataclass(eq=False)
class _Worker:
    node: Any
    channel: Any
    client: CoordinatorClient
    line: Heartbeat | None = None
    has_left: bool = False
    flaw: str | None = None
    """What would have stopped the run, had this worker not come late to replace another."""

    requests: dict[asyncio.Task[None], str] = field(default_factory=dict)
    """Those that are being answered, with their methods."""


class Workers:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reporter = ReporterPlugin.of(config)
        self._dsession: Any = config.pluginmanager.get_plugin("dsession")
        self._workers: dict[Any, _Worker] = {}
        self._told: dict[str, str] = {}
        """Each problem, with the first worker that had it."""

        self._without_evals: str | None = None
        self._first: consistency.WorkerManifest | None = None
        self._checksums: dict[str, int] = {}
        """Of each Python file, as the first local worker to import it found it."""

        self._recovery = WorkerRecovery(
            self._dsession, take_over=self._take_over, on_desertion=self._give_up
        )
        config.pluginmanager.register(self._recovery)
        self._barrier = PreflightBarrier(self._recovery.survivors)

    @classmethod
    def of(cls, config: pytest.Config) -> Workers:
        if not config.pluginmanager.has_plugin(NAME):
            config.pluginmanager.register(cls(config), NAME)
        return cast(Workers, config.pluginmanager.get_plugin(NAME))

    def greet(self, node: Any, channel: Any, greeting: dict[str, Any], collected: int) -> None:
        reporter, problems = self._reporter, self._attribute(node, greeting["problems"])
        is_first = "plan" in greeting and not reporter.coordinator
        plan = RunPlan.model_validate_json(greeting["plan"]) if is_first else None
        reporter.take_on(plan, problems, greeting["unasked"])
        if "plan" not in greeting and not problems:
            self._without_evals = _name(node)
        if self._without_evals and reporter.coordinator:
            message = f"{self._without_evals} would skip every eval, unlike another worker."
            reporter.refuse({f"{message} {consistency.SAME_VARIABLES}": Code.WORKER_DIFFERS.name})
        if "plan" not in greeting:
            return
        assert reporter.coordinator
        worker = _Worker(node, channel, CoordinatorClient(reporter.coordinator, reporter.held))
        self._workers[node] = worker
        if len(reporter.coordinator.plan.attempts) == collected:
            # An attempt takes minutes, so none is to queue behind many while a worker is idle.
            self._dsession.sched.maxschedchunk = self._config.option.maxschedchunk or 1
        if self._config.option.dist == "each":
            message = "--dist each would make every attempt once on each worker. Use --dist load."
            reporter.refuse({message: Code.INVALID_OPTION.name})
        self._compare_files(worker, greeting.get("checksums", {}))
        if manifest := greeting.get("manifest"):
            self._vet(worker, manifest)
            worker.line = Heartbeat(channel, partial(self._abandon, node))
        loop = reporter.io_loop.loop

        def receive(message: Any) -> None:
            if message != BEAT:
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(self._dispatch, worker, *message)

        channel.setcallback(receive, endmarker=_LEAVE)

    def stop(self) -> None:
        """After an interruption, have the workers destroy their sandboxes and hand them in."""
        coordinator, workers = self._reporter.coordinator, self._workers.values()
        if not coordinator or not coordinator.halted:
            return
        for worker in workers:
            with suppress(OSError):
                worker.channel.send(STOP)
        deadline = time.monotonic() + STOP_TIMEOUT
        while coordinator.running and time.monotonic() < deadline:
            if all(worker.has_left and not worker.requests for worker in workers):
                return
            time.sleep(0.02)

    def log_the_rest(self) -> None:
        """xdist stops reading its queue when it is interrupted, and attempts end after that."""
        coordinator, queue = self._reporter.coordinator, self._dsession.queue
        assert coordinator
        while not queue.empty():
            event, details = queue.get()
            if event == "testreport" and details["rep"].nodeid in coordinator.plan.attempts:
                self._dsession.worker_testreport(**details)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._reporter.io_loop.loop.call_soon_threadsafe(self._barrier.excuse, node)

    def _attribute(self, node: Any, problems: Problems) -> Problems:
        if not node.workerinput["reeval"]["apart"]:
            return problems
        names = {text: self._told.setdefault(text, _name(node)) for text in problems}
        return {f"on {names[text]}: {text}": code for text, code in problems.items()}

    def _compare_files(self, worker: _Worker, checksums: dict[str, int]) -> None:
        """Local workers share their files, but do not import them at the same moment."""
        for path, checksum in checksums.items():
            if self._checksums.setdefault(path, checksum) == checksum:
                continue
            name = shown(Path(path), self._config.invocation_params.dir)
            if self._dsession.sched.collection_is_completed:
                worker.flaw = f"has imported {name}, which was saved after the run began."
            else:
                message = f"{name} was saved while the workers were starting. Run the evals again."
                self._reporter.refuse({message: Code.WORKER_DIFFERS.name})

    def _vet(self, worker: _Worker, manifest: consistency.WorkerManifest) -> None:
        reporter, name = self._reporter, _name(worker.node)
        assert reporter.coordinator
        self._first = self._first or manifest
        root = reporter.coordinator.store.root
        how = next(consistency.differences(self._config, root, manifest, self._first), None)
        if self._barrier.has_passed:
            worker.flaw = how
        elif how:
            reporter.refuse({f"{self._told.setdefault(how, name)} {how}": Code.WORKER_DIFFERS.name})

    def _dispatch(self, worker: _Worker, number: int | None, method: str, arguments: Any) -> None:
        if method in ("refuse", "say", "show_step"):
            getattr(self._reporter, method)(*arguments)
            return

        async def answer() -> None:
            result = await wrap(self._serve(worker, method, *arguments))
            self._reporter.announce(partial(_log, worker.node))
            if number:
                with suppress(OSError):
                    worker.channel.send((number, result))

        if method == "leave":
            self._see_off(worker)
        task = asyncio.ensure_future(answer())
        worker.requests[task] = method
        task.add_done_callback(worker.requests.pop)

    async def _serve(self, worker: _Worker, method: str, *arguments: Any) -> object:
        if method in ("agree", "begin") and (problems := self._reporter.problems):
            self._barrier.excuse(worker.node)
            raise problems[0]
        if method == "agree":
            return await self._agree(worker, *arguments)
        if method == "resign" or (method == "begin" and worker.flaw):
            self._write_off(worker.node, worker.flaw or "has lost its engine.")
            # To xdist this is a crash, so it gives the worker's items to the others.
            return worker.node.ensure_teardown()
        return await getattr(worker.client, method)(*arguments)

    async def _agree(self, worker: _Worker, preflight: Result) -> list[str]:
        if not self._barrier.has_passed:
            return await self._barrier.answer(worker.node, _name(worker.node), preflight)
        try:
            self._barrier.enter(preflight)
        except ReevalError as error:
            worker.flaw = f"failed its preflight: {error}"
        return []

    def _see_off(self, worker: _Worker) -> None:
        worker.has_left = True
        if worker.line:
            worker.line.close()
        # What it was waiting for must not be granted now, but what it handed in is kept.
        for task, method in worker.requests.items():
            if method in ("claim", "admit", "reserve", "agree"):
                task.cancel()

    def _abandon(self, node: Any) -> None:
        spec = node.gateway.spec
        self._write_off(node, "does not answer.")
        cut(node.nodemanager.group[spec.via] if spec.via else node.gateway)

    def _write_off(self, node: Any, why: str) -> None:
        self._reporter.say(f"reeval: {_name(node)} {why}\nThe run goes on without it.")
        self._recovery.unreachable.add(str(node.gateway.spec))

    def _take_over(self, id: str, node: Any) -> bool:
        coordinator, worker = self._reporter.coordinator, self._workers.get(node)
        if not coordinator or not worker or id not in coordinator.plan.attempts:
            return False
        self._enter_lost(id, worker, f"{_name(node)} was lost while it had this attempt")
        return True

    def _give_up(self) -> None:
        coordinator = self._reporter.coordinator
        if not coordinator or not coordinator.run or coordinator.halted:
            return
        made = coordinator.ended | {attempt.id for attempt in coordinator.plan.finished}
        if left := [id for id in coordinator.plan.attempts if id not in made]:
            # One error stands for them all, in the exit code and in JUnit.
            self._enter_lost(left[0], [*self._workers.values()][-1], "no worker is left to run it")
            coordinator.halted = DESERTED

    def _enter_lost(self, id: str, worker: _Worker, why: str) -> None:
        """Unless it was handed in at the last moment, or made before the run was resumed."""
        reporter, coordinator = self._reporter, self._reporter.coordinator
        assert coordinator
        _, cell, n = coordinator.plan.attempts[id]
        problem = Problem(kind="infra", message=why, code=Code.WORKER_LOST.name)
        lost = AttemptRecord(id=id, cell=cell, n=n, outcome="infra_error", error=problem)
        attempt = next((each for each in coordinator.plan.finished if each.id == id), lost)

        async def enter() -> None:
            self._see_off(worker)
            await asyncio.gather(*worker.requests, return_exceptions=True)
            if id not in coordinator.ended:
                await coordinator.begin(())
                reporter.held[id] = _reports_for(attempt, self._config)
                await coordinator.finish(attempt, {})

        reporter.io_loop.run(enter())
        reporter.announce(reporter.log)


def _name(node: Any) -> str:
    """Not its whole spec, which may set a key."""
    spec = node.gateway.spec
    address = spec.via or spec.socket or (spec.ssh and spec.ssh.split()[-1])
    return f"worker {address or node.gateway.id}"


def _reports_for(attempt: AttemptRecord, config: pytest.Config) -> list[Any]:
    """Blank ones, which the attempt's ruling then fills in."""
    path = attempt.id.partition("::")[0]
    place = path, None, attempt.id
    reports = [
        pytest.TestReport(attempt.id, place, {}, "passed", None, when)
        for when in ("setup", "call", "teardown")
    ]
    if attempt.xfail and attempt.error:
        call = reports[1]
        call.outcome, call.longrepr, call.wasxfail = "skipped", attempt.error.message, ""
    return [config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports]


def _log(node: Any, reports: list[pytest.TestReport]) -> None:
    """Queue reports as if the worker had just sent them, for the controller's main thread."""
    where = {"nodeid": reports[0].nodeid, "location": reports[0].location}
    node.notify_inproc("logstart", node=node, **where)
    for report in reports:
        node.notify_inproc("testreport", node=node, rep=report)
    node.notify_inproc("logfinish", node=node, **where)
