"""The plugin of the process that reports: the only process, or xdist's controller."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_reeval.attempt.io_loop import IoLoop
from pytest_reeval.common.errors import Code, Exit, ReevalError
from pytest_reeval.common.text import plural, printable, shown
from pytest_reeval.plan.previous_run import PreviousRun
from pytest_reeval.plan.project import read_variables
from pytest_reeval.pytest_plugin.execution.signals import Signals
from pytest_reeval.pytest_plugin.reporting import reports
from pytest_reeval.pytest_plugin.reporting.client import Problems
from pytest_reeval.pytest_plugin.reporting.console import Console
from pytest_reeval.pytest_plugin.reporting.resume_command import to_give_again
from pytest_reeval.results.gates import measured_by_failed_gates
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.results.remarks import Remark
from pytest_reeval.results.render import Line, Page, for_terminal
from pytest_reeval.run.client import CoordinatorClient
from pytest_reeval.run.coordinator import Coordinator
from pytest_reeval.run.run_plan import RunPlan

if TYPE_CHECKING:
    from pytest_reeval.pytest_plugin.collection.selection import Selection
    from pytest_reeval.run.preflight import Findings

NAME = "reeval-reporter"

_MARKUP = {"good": {"green": True}, "bad": {"red": True}, "warning": {"yellow": True}, "plain": {}}


class ReporterPlugin:
    is_apart = False

    def __init__(self, config: pytest.Config) -> None:
        self.coordinator: Coordinator | None = None
        self.signals: Signals | None = None

        self.held: dict[str, Any] = {}
        """Each attempt's reports, until it is ruled on."""

        self._config = config
        self._console: Console | None = None
        self._problems: Problems = {}
        self._unasked = 0
        self._infra_errors = 0
        self._epilogue: list[Line] = []

    @classmethod
    def of(cls, config: pytest.Config) -> ReporterPlugin:
        if not config.pluginmanager.has_plugin(NAME):
            config.pluginmanager.register(cls(config), NAME)
        plugin: ReporterPlugin = config.pluginmanager.get_plugin(NAME)  # type: ignore[assignment]
        return plugin

    @cached_property
    def io_loop(self) -> IoLoop:
        return IoLoop()

    @cached_property
    def client(self) -> CoordinatorClient:
        assert self.coordinator
        return CoordinatorClient(self.coordinator, self.held)

    @property
    def problems(self) -> list[ReevalError]:
        return [ReevalError(Code[code], message) for message, code in self._problems.items()]

    def result(self) -> object:
        """The record as JSON or, from a dry run, the evals that were planned."""
        if not self.coordinator:
            return None
        if run := self.coordinator.run:
            return run.model_dump(mode="json")
        return {"evals": [case.model_dump(mode="json") for case in self.coordinator.plan.evals]}

    def resume_arguments(self) -> list[str]:
        assert self.coordinator
        plan = self.coordinator.plan
        redactor = Redactor(read_variables(Path(plan.root)), plan.secret_variables)
        return list(to_give_again(self._config.invocation_params.args, redactor.text))

    def variables(self, root: Path) -> dict[str, str]:
        return read_variables(root)

    def earlier(self, root: Path, history: str) -> PreviousRun:
        option = self._config.option
        return PreviousRun.find(root, history, option.reeval_resume, option.reeval_regrade)

    def open(self, selection: Selection, problems: Problems) -> None:
        self.take_on(selection.plan, problems, selection.unasked)

    def take_on(self, plan: RunPlan | None, problems: Problems, unasked: int) -> None:
        self.refuse(problems)
        self._unasked = unasked
        if plan is None or self.coordinator:
            return
        self.coordinator = Coordinator(plan, self.say)
        if not self._config.getoption("reeval_dry_run"):
            self._console, self.signals = Console(self._config), Signals(self._config)
            asyncio.run_coroutine_threadsafe(
                self._console.watch(self.coordinator), self.io_loop.loop
            )

    async def agree(self, preflight: Awaitable[Findings]) -> list[str]:
        return (await preflight)["notes"]

    def refuse(self, problems: Problems) -> None:
        self._problems |= problems

    def say(self, text: str) -> None:
        assert self._console
        self._console.say(text)

    def show_step(self, id: str, text: str) -> None:
        if self.coordinator and (running := self.coordinator.running.get(id)):
            running.step = text

    def finish(self, record: bytes, files: dict[str, bytes], packed: Any) -> None:
        self.io_loop.run(self.client.finish(record, files, packed))
        self.announce(self.log)

    def announce(self, log: Callable[[list[pytest.TestReport]], None]) -> None:
        """Hand pytest the reports of the attempts that have been ruled on."""
        coordinator = self.coordinator
        while coordinator and coordinator.run and coordinator.rulings:
            ruling = coordinator.rulings.popleft()
            folder = coordinator.store.folder(coordinator.run.run_id) / str(ruling.attempt.folder)
            if packed := self.held.pop(ruling.attempt.id, None):
                found = reports.unpack(self._config, packed)
                if restyled := reports.restyle(found, ruling, self._shown(folder)):
                    log(restyled)

    def log(self, found: list[pytest.TestReport]) -> None:
        hook, first = self._config.hook, found[0]
        hook.pytest_runtest_logstart(nodeid=first.nodeid, location=first.location)
        for report in found:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=first.nodeid, location=first.location)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logstart(self) -> Generator[None, Any, Any]:
        with self._console.yielded() if self._console else nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        self._infra_errors += reports.is_infra_error(report)
        with self._console.yielded() if self._console else nullcontext():
            result = yield
        session = self._config.pluginmanager.get_plugin("session")
        if self.coordinator and session and session.shouldfail:
            self.coordinator.halted = str(session.shouldfail)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("error", "E", "INFRA ERROR") if reports.is_infra_error(report) else None

    def pytest_enter_pdb(self) -> None:
        if self._console:
            self._console.stop_drawing()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Around the writers of JUnit and of the cache, and before the terminal's summary."""
        with suppress(KeyboardInterrupt):
            self._conclude()
        session.exitstatus = self._exit_code(session)
        try:
            yield
            self._remember_failed_gates()
        except OSError:
            # pytest's own files are on the same disk, and the summary is to say that it is full.
            if Code.CANNOT_WRITE.name not in self._problems.values():
                raise
        finally:
            self._clean_up()

    def _conclude(self) -> None:
        coordinator = self.coordinator
        if not coordinator or not self._console:
            return
        self._console.stop_drawing()
        if self.signals and self.signals.received:
            coordinator.halted = "it was interrupted"
        if workers := self._config.pluginmanager.get_plugin("reeval-workers"):
            workers.stop()
        self.io_loop.run(coordinator.conclude())
        if workers:
            workers.log_the_rest()
        self.announce(self.log)
        if coordinator.plan.questions and coordinator.run and not coordinator.halted:
            from pytest_reeval.run.post_run import ask_questions

            self.io_loop.run(ask_questions(coordinator))
        if coordinator.plan.analysis and coordinator.run and not coordinator.halted:
            from pytest_reeval.run.post_run import explain

            self.io_loop.run(explain(coordinator))
        if error := coordinator.unsaved:
            self.refuse({error.message: error.code.name})
        if coordinator.recorder:
            self._epilogue = coordinator.recorder.close(recording=coordinator.plan.recording)

    def _clean_up(self) -> None:
        if "io_loop" not in vars(self):
            return
        self.io_loop.run(self.io_loop.finish_background_tasks())
        if self.coordinator:
            self.io_loop.run(self.coordinator.snapshots.discard())
        self.io_loop.stop()

    def _exit_code(self, session: pytest.Session) -> int:
        status, codes = session.exitstatus, pytest.ExitCode
        if self.signals and self.signals.received:
            return 128 + self.signals.received
        if self._problems and status != codes.INTERNAL_ERROR:
            return Exit.USAGE
        # Under xdist, -x counts as an interruption.
        failed = status == codes.TESTS_FAILED or (
            status == codes.INTERRUPTED and session.shouldfail
        )
        if self.coordinator and failed:
            return Exit.INFRA if 0 < session.testsfailed == self._infra_errors else Exit.FAILED
        return status

    def _remember_failed_gates(self) -> None:
        """Have --lf rerun all that a failed gate was measured on."""
        run, cache = self.coordinator and self.coordinator.run, getattr(self._config, "cache", None)
        if run and cache and (ids := list(measured_by_failed_gates(run))):
            cache.set(
                "cache/lastfailed", cache.get("cache/lastfailed", {}) | dict.fromkeys(ids, True)
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, Any, Any]:
        result = yield
        if lines := list(self._summary(self._config.get_terminal_writer().fullwidth)):
            terminalreporter.write_sep("=", "reeval")
            for text, tone in lines:
                terminalreporter.line(text, **_MARKUP[tone])
        return result

    def _summary(self, width: int) -> Iterator[Line]:
        coordinator = self.coordinator
        if coordinator and self._config.getoption("reeval_dry_run"):
            from pytest_reeval.run.estimate import describe_plan

            yield from describe_plan(
                coordinator.plan,
                coordinator.store,
                width,
                in_full=self._config.get_verbosity() > 0,
            )
        elif coordinator and (run := coordinator.run):
            in_full = self._config.get_verbosity() > 0
            yield from for_terminal(run, width, in_full=in_full, arguments=self.resume_arguments())
            for text in (*coordinator.allowance.closing_lines(run), *coordinator.what_was_saved()):
                yield from Page(width).remark(Remark(text))
            if not coordinator.unsaved:
                yield self._shown(coordinator.store.folder(run.run_id) / "summary.md"), "plain"
        yield from self._epilogue
        if self._unasked:
            skipped = f"Skipped {plural(self._unasked, 'attempt')} of evals that cost money."
            yield f"{skipped} Run them with: pytest -m reeval", "warning"
        yield from ((printable(f"reeval: {problem}"), "bad") for problem in self._problems)

    def _shown(self, path: Path) -> str:
        return shown(path, self._config.invocation_params.dir)
