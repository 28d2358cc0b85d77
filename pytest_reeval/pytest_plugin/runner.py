"""The plugin of a process that collects and runs evals: the only process, or an xdist worker."""

from __future__ import annotations

import asyncio
import inspect
import sys
import warnings
from collections.abc import Generator
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_reeval.attempt import watchdog
from pytest_reeval.attempt.run_context import RunContext
from pytest_reeval.common.errors import Exit, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.plan.validation import distinct_cells
from pytest_reeval.pytest_plugin import heap
from pytest_reeval.pytest_plugin.capture import routing
from pytest_reeval.pytest_plugin.collection.case_files import CaseFile
from pytest_reeval.pytest_plugin.collection.expansion import expand, plan_of
from pytest_reeval.pytest_plugin.collection.inventory import Inventory
from pytest_reeval.pytest_plugin.collection.projects import Projects
from pytest_reeval.pytest_plugin.collection.python_files import PythonFiles
from pytest_reeval.pytest_plugin.collection.rewrite import record_asserts
from pytest_reeval.pytest_plugin.collection.selection import Selection, select
from pytest_reeval.pytest_plugin.compat import other_plugins, pytest_files, pytest_internals
from pytest_reeval.pytest_plugin.execution import item_run
from pytest_reeval.pytest_plugin.execution.scheduler import Scheduler
from pytest_reeval.pytest_plugin.reporting import reports
from pytest_reeval.pytest_plugin.reporting.client import link_of
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.run.once import RunOnce
from pytest_reeval.run.preflight import Findings, preflight

NAME = "reeval-evals"
NOT_RUN = "no eval can run: the reason is at the end"


class RunnerPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._projects = Projects(config)
        self._files = PythonFiles.of(config)
        self._last_module: object = None
        self._unplanned: list[ReevalError] = []
        self._unreadable: list[ReevalError] = []
        self.selection = Selection()
        self._scheduler: Scheduler | None = None
        self._garbage = heap.Garbage()
        self._is_refused = False
        self._is_setting_up_an_eval = False
        self._link = link_of(config)
        self._routing: routing.Routing | None = None
        # It is never undone, as pytest writes to what it patches until its very last hook.
        self._patch = pytest.MonkeyPatch()
        self._inventory = Inventory(config)
        config.pluginmanager.register(self._inventory)

    @classmethod
    def of(cls, config: pytest.Config) -> RunnerPlugin:
        if not config.pluginmanager.has_plugin(NAME):
            config.pluginmanager.register(cls(config), NAME)
            config.pluginmanager.register(other_plugins)
        plugin: RunnerPlugin = config.pluginmanager.get_plugin(NAME)  # type: ignore[assignment]
        return plugin

    def collect(self, path: Path, parent: pytest.Collector) -> CaseFile:
        return CaseFile.from_parent(
            parent, path=path, projects=self._projects, broken=self._unreadable
        )

    def expand(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.module is not self._last_module:
            self._last_module = metafunc.module
            self._files.keep_imported()
        self._files.pin([inspect.getfile(inspect.unwrap(metafunc.function))])
        # An id is in the terminal, the record, JUnit and pytest's cache, and must match in all.
        secrets = self._projects.secrets(metafunc.definition.path)
        pytest_internals.replace_in_ids(metafunc, secrets, "REDACTED")
        expand(metafunc, self._projects, self._unplanned)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Every other plugin has had its say by now, and xdist has yet to report the items."""
        earlier = next(iter(self._projects.earlier.values()), None)
        self.selection = selection = select(
            session, session.items, self._unplanned, self._unreadable, earlier
        )
        if selection.plan and selection.project:
            selection.plan.collected = self._inventory.by_file(selection.project.root)
        self._is_refused = bool(selection.problems)
        problems = {self._projects.masked(e.message): e.code.name for e in selection.problems}
        self._link.open(selection, problems)
        mask = self._redactor.text if selection.project else self._projects.masked
        pytest_files.mask_logs(self._config, mask, self._patch)
        if selection.attempts and len(selection.attempts) == len(session.items):
            heap.set_aside()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        # Progress is written past this buffer, and must come after what is in it.
        sys.stdout.flush()
        if self._link.is_apart and self.selection.plan and not self._config.option.setuponly:
            # The other workers wait for it, whenever this one comes to its own first eval.
            asyncio.run_coroutine_threadsafe(self._preflight(self._run), self._link.io_loop.loop)
        return (
            True if self._config.getoption("reeval_dry_run") and not session.testsfailed else None
        )

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtestloop")
    def pytest_runtestloop_cut_short(self) -> Generator[None, Any, Any]:
        """Another plugin, or a signal, can end pytest's loop between two items' turns."""
        try:
            with self._files.serving_imports() if self.selection.attempts else nullcontext():
                return (yield)
        except BaseException as error:
            if self._scheduler:
                self._scheduler.abort(str(error))
            raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        is_ours = item in self.selection.attempts and not self._config.getoption("setuponly", False)
        if is_ours and not self._scheduler and not self._is_refused:
            try:
                self._scheduler = self._start(item.session)
            except ReevalError as error:
                self._is_refused = True
                self._link.refuse({self._redactor.text(error.message): error.code.name})
        if is_ours and self._scheduler and isinstance(item, pytest.Function):
            self._scheduler.take_turn(item, nextitem)
            return True
        if self._is_refused and plan_of(item):
            item.add_marker(pytest.mark.skip(reason=NOT_RUN), append=False)
        return None

    @cached_property
    def _redactor(self) -> Redactor:
        assert self.selection.project
        cells = distinct_cells(self.selection.to_run)
        secrets = {secret.variable for cell in cells for secret in cell.recipe.secrets()}
        return Redactor(self.selection.project.variables, secrets)

    @cached_property
    def _run(self) -> RunContext:
        project, earlier = self.selection.project, self.selection.earlier
        link, redactor = self._link, self._redactor
        assert project
        assert self.selection.plan
        host = Host(
            root=project.root,
            variables=project.variables,
            say=lambda text: link.say(redactor.text(text)),
            once=RunOnce(link.client),
            declared=frozenset(self.selection.plan.secret_variables),
        )
        cases = dict.fromkeys(planned.eval for planned in self.selection.attempts.values())
        return RunContext(
            project=project,
            io_loop=link.io_loop,
            host=host,
            coordinator=link.client,
            redactor=redactor,
            verbosity=self._config.get_verbosity(),
            show_step=link.show_step,
            case_numbers={case: number for number, case in enumerate(cases)},
            earlier=earlier,
        )

    async def _preflight(self, run: RunContext) -> list[str]:
        selection, host = self.selection, run.host

        async def check() -> Findings:
            try:
                return await preflight(
                    run.project, selection.to_run, host, selection.earlier, run.coordinator
                )
            except ReevalError as error:
                if error.code.exit is not Exit.USAGE:
                    host.say(f"reeval: {error}\nEvery eval needs this sandbox, so nothing runs.")
                raise ReevalError(error.code, run.redactor.text(error.message)) from None

        return await host.once("preflight", lambda: self._link.agree(check()))

    def _start(self, session: pytest.Session) -> Scheduler:
        """Preflight waits for the first eval, so that it holds up no ordinary test."""
        selection, config, run = self.selection, self._config, self._run
        project, io_loop, client = run.project, run.io_loop, self._link.client
        assert selection.plan
        notes: list[str] = []
        try:
            with io_loop.meanwhile(self._preflight(run)) as checked:
                record_asserts(self._sources(), self._files, config)
                if len(selection.attempts) == session.testscollected:
                    heap.set_aside()
                notes = checked.result()
        except ReevalError as error:
            if error.code.exit is Exit.USAGE:
                raise
            run.fault = error
        config.add_cleanup(watchdog.install())
        is_serial = config.option.usepdb or config.option.trace or hasattr(config, "workerinput")
        concurrency = 1 if is_serial else project.concurrency
        limits = selection.plan.max_concurrent
        routes = self._routing = routing.Routing(config, self._redactor)
        scheduler = Scheduler(selection.attempts, run, routes, concurrency, limits, self._hand_in)
        io_loop.run(client.begin([*notes, *scheduler.notes()]))
        return scheduler

    def _sources(self) -> dict[str, set[int]]:
        """The files of the selected evals, with their first lines, and the conftests above them."""
        items = {
            (i.path, i.originalname): i
            for i in self.selection.attempts
            if isinstance(i, pytest.Function)
        }
        paths = {path for path, _ in items}
        conftests = {str(folder / "conftest.py") for path in paths for folder in path.parents}
        sources = {name: set[int]() for name in (*map(str, paths), *conftests)}
        for item in items.values():
            code = inspect.unwrap(item.function).__code__
            sources.setdefault(code.co_filename, set()).add(code.co_firstlineno)
        return sources

    def _hand_in(self, landed: item_run.ItemRun) -> None:
        earlier, planned = self.selection.earlier, self.selection.attempts[landed.item]
        if way := landed.shared and landed.shared.patched_with:
            note = (
                f"{planned.eval.group} changed the process through {way}, "
                "so the other attempts waited until its body had ended."
            )
            self._link.io_loop.run(self._link.client.begin([note]))
        finished = earlier and earlier.finished(planned)
        record, files = (landed.stand_for(finished), {}) if finished else landed.to_record()
        self._link.finish(record, files, reports.pack(self._config, landed.reports, self._redactor))
        self._garbage.add(sum(map(len, files.values())))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if item_run.key not in item.stash:
            return (yield)
        self._is_setting_up_an_eval = True
        try:
            with item.stash[item_run.key].in_fixtures("setup"):
                return (yield)
        finally:
            self._is_setting_up_an_eval = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if item_run.key not in item.stash:
            return (yield)
        with item.stash[item_run.key].in_fixtures("teardown"):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if not self._is_setting_up_an_eval:
            return (yield)
        # What a wider fixture starts will outlive this attempt.
        owner = nullcontext() if fixturedef.scope == "function" else routing.owned_by(None)
        with pytest_internals.on_session_loop(fixturedef.func), owner:
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        if item_run.key not in pyfuncitem.stash:
            return None
        pyfuncitem.stash[item_run.key].call()
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        text = str(warning_message.message)
        if self._scheduler and (masked := self._redactor.text(text)) != text:
            warning_message.message = masked

    def pytest_enter_pdb(self) -> None:
        if self._scheduler:
            self._scheduler.stop_the_clocks()
        if self._routing:
            self._routing.release_the_terminal()

    def pytest_keyboard_interrupt(self) -> None:
        """pytest goes on to show where that was, perhaps with an eval's locals."""
        if self._scheduler:
            pytest_files.mask_terminal(self._config, self._redactor.text, self._patch)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """A subtest's report is logged from the body, and so has not been masked."""
        if self._scheduler and self._scheduler.is_running(report.nodeid):
            packed = reports.pack(self._config, [report], self._redactor)
            vars(report).update(vars(reports.unpack(self._config, packed)[0]))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if not call.excinfo:
            return (yield)
        if current := item.stash.get(item_run.key, None):
            current.errors.setdefault(call.when, call.excinfo.value)
        # pytest parses the source to show it. A failed task that is collected meanwhile logs a
        # traceback, which parses too, and some Python 3.11s crash on that (CPython issue 106905).
        with heap.paused():
            return (yield)
