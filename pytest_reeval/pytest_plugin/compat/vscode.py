"""What the pytest adapter of VS Code's Python extension needs, beyond ordinary reports.

It keeps the first result that it hears of for an id. So it hears nothing of an attempt until the
gates have ruled, which under xdist is on the controller, where there are no items.
"""

from __future__ import annotations

from collections.abc import Generator
from types import SimpleNamespace
from typing import Any

import pytest

ADAPTER = "vscode_pytest"


class VsCode:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._adapter: Any = config.pluginmanager.get_plugin(ADAPTER)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """One parametrized item outside a .py file, or with no id, ends its whole discovery."""
        for item in session.items if self._config.option.collectonly else ():
            is_odd = item.path.suffix != ".py" or "[" not in item.name
            if is_odd and item.get_closest_marker("reeval"):
                vars(item).pop("callspec", None)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Make up for the hooks from which it learns an item's file, and errors outside a call."""
        if "reeval" not in report.keywords and not hasattr(report, "reeval_infra_error"):
            return
        path = self._config.rootpath / report.nodeid.partition("::")[0]
        vars(self._adapter).get("map_id_to_path", {}).setdefault(report.nodeid, path)
        if report.failed and report.when != "call":
            node = SimpleNamespace(nodeid=report.nodeid, path=path)
            call = pytest.CallInfo.from_call(pytest.fail, "setup")
            self._adapter.pytest_exception_interact(node, call, report)
