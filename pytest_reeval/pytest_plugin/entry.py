"""The module that every pytest run loads. The rest is imported once there is an eval."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_reeval.plan.locate import config_files
from pytest_reeval.pytest_plugin import (
    forget_unloaded,
    heap,
    hookspecs,
    options,
    spare_from_rewriting,
    workers,
)
from pytest_reeval.pytest_plugin.collection.python_files import PythonFiles
from pytest_reeval.pytest_plugin.compat import vscode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from pytest_reeval.attempt.api.context import Attempt
    from pytest_reeval.pytest_plugin.runner import RunnerPlugin

_MARKERS = (
    "reeval(**options): an eval's options. Every eval matches -m reeval.",
    "compare(baseline, variants, gate, min_lift, harness): run an eval with and without a change.",
    "profile(name, **options): an eval's options under one profile.",
)
_TAGS = ("smoke: a quick eval.", "slow: a slow eval.")

_searched = pytest.StashKey[set[Path]]()
_has_config = pytest.StashKey[bool]()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    # Again, for the `reeval` command, which imports this package before pytest has marked it.
    spare_from_rewriting()
    forget_unloaded()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_plugin_registered(plugin_name: str, manager: pytest.PytestPluginManager) -> None:
    if config := manager.get_plugin("pytestconfig"):
        files = PythonFiles.of(config)
        if plugin_name.endswith("conftest.py"):
            files.keep(plugin_name)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    # Read before any file of the project has had the chance to set it.
    early_config.stash[options.shell] = options.from_the_shell(early_config)
    try:
        return (yield)
    except Exception as error:
        if _is_ours(error.__cause__):
            print(f"reeval: {error.__cause__}", file=sys.__stderr__)
            raise SystemExit(2) from None
        raise


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if config.getoption("reeval_dry_run") and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0
    try:
        return (yield)
    except pytest.UsageError as error:
        if not config.pluginmanager.has_plugin("reeval-reporter"):
            raise
        print(*(f"ERROR: {message}" for message in error.args), sep="\n", file=sys.stderr)
        return 2
    finally:
        heap.put_back()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.pluginmanager.has_plugin(vscode.ADAPTER):
        config.pluginmanager.register(vscode.VsCode(config))
    if config.getoption("reeval_evals_only"):
        from pytest_reeval.pytest_plugin.collection import search

        config.pluginmanager.register(search.EvalSearch(config), search.NAME)
    config.stash[_searched] = set()
    _register_tags(config, config.invocation_params.dir)
    # We bring pytest-asyncio, so its advice must not reach a user who never chose it.
    warnings.filterwarnings(
        "ignore", 'The configuration option "asyncio_default_fixture_loop_scope'
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> None:
    _register_tags(parent.config, module_path.parent)
    if _has_config in parent.config.stash:
        heap.collect_seldom()


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        PythonFiles.of(collector.config).keep(collector.path)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix in (".yaml", ".yml"):
        from pytest_reeval.cases.locate import is_case_file

        if is_case_file(file_path, is_asked_for=parent.session.isinitpath(file_path)):
            heap.collect_seldom()
            return _evals(parent.config).collect(file_path, parent)
    return None


def _register_tags(config: pytest.Config, path: Path) -> None:
    """Only where there is a config: elsewhere these names must stay unknown to pytest."""
    new = [folder for folder in (path, *path.parents) if folder not in config.stash[_searched]]
    config.stash[_searched].update(new)
    has_hook = config.hook.pytest_reeval_config.get_hookimpls()
    if has_hook or config.option.reeval_config or any(map(config_files, new)):
        config.stash[_has_config] = True
        for tag in _TAGS:
            options.register_marker(config, tag)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, Any, Any]:
    config = session.config
    with heap.thresholds_restored():
        if options.any_given(config) and not config.pluginmanager.has_plugin("dsession"):
            heap.collect_seldom()
            _evals(config)
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, Any, Any]:
    if "c" not in metafunc.fixturenames:
        return (yield)
    from pytest_reeval.pytest_plugin.compat.pytest_internals import drop_anyio_backend, uses_fixture

    if uses_fixture(metafunc, "c", module=__name__):
        drop_anyio_backend(metafunc)
    result = yield
    # A parameter of that name has replaced the fixture by now.
    if uses_fixture(metafunc, "c", module=__name__):
        _evals(metafunc.config).expand(metafunc)
    return result


def pytest_exception_interact(
    node: pytest.Item | pytest.Collector,
    call: pytest.CallInfo[Any],
    report: pytest.CollectReport | pytest.TestReport,
) -> None:
    if call.when == "collect" and call.excinfo:
        for error in filter(_is_ours, (call.excinfo.value, call.excinfo.value.__cause__)):
            report.longrepr = f"reeval: {error}"
            _evals(node.config)


def _is_ours(error: BaseException | None) -> bool:
    return type(error).__module__ == "pytest_reeval.common.errors"


def _evals(config: pytest.Config) -> RunnerPlugin:
    from pytest_reeval.pytest_plugin.runner import RunnerPlugin

    return RunnerPlugin.of(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    workers.prepare(config, specs)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    workers.equip(node)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    workers.receive_greeting(node, len(ids))


@pytest.fixture(scope="session")
def _reeval_loop(request: pytest.FixtureRequest) -> Iterator[AbstractEventLoop]:
    from pytest_reeval.pytest_plugin.compat.pytest_internals import session_loop
    from pytest_reeval.pytest_plugin.execution.signals import eval_loop

    with session_loop(request) as loop:
        request.config.stash[eval_loop] = loop
        yield loop


@pytest.fixture
def c(request: pytest.FixtureRequest) -> Attempt:
    """One attempt of an agent at this eval, in a sandbox of its own."""
    __tracebackhide__ = True
    from pytest_reeval.pytest_plugin.execution.item_run import attempt_for

    return attempt_for(request)
