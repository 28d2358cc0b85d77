"""The session and the scheduler of xdist's controller.

xdist gives up on a run when it cannot replace a lost worker, and it has no hook to change that.
Three of the session's methods are therefore wrapped, so that the other workers carry on.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import pytest
from execnet import RemoteError
from execnet.gateway_bootstrap import HostNotFound

NO_WORKER_LEFT = "no worker was left"


class XdistSession:
    def __init__(
        self,
        config: pytest.Config,
        on_lost_item: Callable[[str, Any], bool],
        on_no_worker_left: Callable[[], None],
    ) -> None:
        """`on_lost_item` gets the id that a lost node was running, and says if it reported it."""
        dsession: Any = config.pluginmanager.get_plugin("dsession")
        self._dsession = dsession
        self._on_lost_item = on_lost_item
        self._on_no_worker_left = on_no_worker_left
        self._unusable_specs: set[str] = set()
        self._finished: list[Any] = []
        self._has_lost_a_worker = False
        self._clone, dsession._clone_node = dsession._clone_node, self._restart
        self._report, dsession.handle_crashitem = dsession.handle_crashitem, self._report_crash
        self._handle_event, dsession.loop_once = dsession.loop_once, self._loop_once
        config.pluginmanager.register(self)

    @property
    def active_nodes(self) -> set[Any]:
        return set(self._dsession._active_nodes)

    @property
    def has_collected(self) -> bool:
        """Whether all the workers that the run started with have collected their items."""
        return bool(self._dsession.sched.collection_is_completed)

    def schedule_items_singly(self) -> None:
        """Send the workers one item at a time, unless the user has given --maxschedchunk."""
        self._dsession.sched.maxschedchunk = self._dsession.config.option.maxschedchunk or 1

    def never_restart(self, node: Any) -> None:
        self._unusable_specs.add(str(node.gateway.spec))

    def log_queued_reports(self, ids: Container[str]) -> None:
        """Log these items' reports from xdist's queue, which it stops reading when interrupted."""
        while not self._dsession.queue.empty():
            event, details = self._dsession.queue.get()
            if event == "testreport" and details["rep"].nodeid in ids:
                self._dsession.worker_testreport(**details)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._has_lost_a_worker = True
        else:
            self._finished.append(node)

    def _report_crash(self, id: str, node: Any) -> None:
        if not self._on_lost_item(id, node):
            self._report(id, node)

    def _restart(self, node: Any) -> bool:
        try:
            if str(node.gateway.spec) not in self._unusable_specs:
                self._clone(node)
                return True
        except (OSError, EOFError, HostNotFound, RemoteError):
            self.never_restart(node)
        self._dsession.report_line(f"worker {node.gateway.id} cannot be started again")
        if not self.has_collected:
            # The scheduler would wait for this worker's collection for ever.
            self._dsession.triggershutdown()
        return False

    def _loop_once(self) -> None:
        dsession = self._dsession
        self._handle_event()
        if (
            dsession._active_nodes
            or not self._has_lost_a_worker
            or self._restart_a_finished_worker()
        ):
            return
        # xdist's loop ends with its last worker, whatever is still queued for it.
        while not dsession.queue.empty():
            event, arguments = dsession.queue.get()
            getattr(dsession, f"worker_{event}")(**arguments)
        dsession.triggershutdown()
        self._on_no_worker_left()
        is_unfinished = dsession.sched.has_pending or not self.has_collected
        if is_unfinished and not dsession._session.testsfailed:
            # Without this, xdist would exit 0.
            dsession.shouldstop = dsession.shouldstop or NO_WORKER_LEFT

    def _restart_a_finished_worker(self) -> bool:
        """Restart a worker that was told to finish before a lost worker's items came back."""
        dsession = self._dsession
        is_wanted = dsession.sched.has_pending and not dsession.shouldstop
        while is_wanted and self._finished and not dsession._summary_report:
            node = self._finished.pop()
            # A socket server takes one connection at a time.
            node.ensure_teardown()
            if self._restart(node):
                dsession.shuttingdown = False
                return True
        return False
