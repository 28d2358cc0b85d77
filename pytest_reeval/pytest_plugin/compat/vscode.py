"""Supporting the pytest adapter of VS Code's Python extension.

The adapter keeps the first result that it receives for an id, so it must receive nothing about an
attempt until the gates have ruled. Under xdist they rule on the controller, which has no items.
"""

from __future__ import annotations

from collections.abc import Generator
from types import SimpleNamespace
from typing import Any

import pytest

ADAPTER = "vscode_pytest"


class VsCodePlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._adapter: Any = config.pluginmanager.get_plugin(ADAPTER)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Hide the parameters of the evals that would make the adapter's whole discovery fail.

        The adapter fails on a parametrized item that is outside a .py file or has no id.
        """
        for item in session.items if self._config.option.collectonly else ():
            is_unsupported = item.path.suffix != ".py" or "[" not in item.name
            if is_unsupported and item.get_closest_marker("reeval"):
                vars(item).pop("callspec", None)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Tell the adapter an eval's file, and any error outside its call phase.

        The adapter usually learns both from hooks that it is not called with for an eval.
        """
        if "reeval" not in report.keywords and not hasattr(report, "reeval_infra_error"):
            return
        path = self._config.rootpath / report.nodeid.partition("::")[0]
        vars(self._adapter).get("map_id_to_path", {}).setdefault(report.nodeid, path)
        if report.failed and report.when != "call":
            node = SimpleNamespace(nodeid=report.nodeid, path=path)
            call = pytest.CallInfo.from_call(pytest.fail, "setup")
            self._adapter.pytest_exception_interact(node, call, report)
