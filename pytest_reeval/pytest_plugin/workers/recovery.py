"""Carrying on without a worker. xdist gives up on a run when it cannot replace one.

It offers no hook for that, so this module uses its private state.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
from execnet import RemoteError
from execnet.gateway_bootstrap import HostNotFound

DESERTED = "no worker was left"


class WorkerRecovery:
    def __init__(
        self,
        dsession: Any,
        *,
        take_over: Callable[[str, Any], bool],
        on_desertion: Callable[[], None],
    ) -> None:
        """`take_over` is given the item that a lost worker had, and says if it has reported it."""
        self.unreachable: set[str] = set()
        """The workers, by their specs, that it would be no use to start again."""

        self._dsession = dsession
        self._take_over = take_over
        self._on_desertion = on_desertion
        self._finished: list[Any] = []
        self._has_lost = False
        self._clone, dsession._clone_node = dsession._clone_node, self._restart
        self._report, dsession.handle_crashitem = dsession.handle_crashitem, self._report_crash
        self._handle_event, dsession.loop_once = dsession.loop_once, self._loop_once

    @property
    def survivors(self) -> set[Any]:
        return set(self._dsession._active_nodes)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._has_lost = True
        else:
            self._finished.append(node)

    def _report_crash(self, id: str, node: Any) -> None:
        if not self._take_over(id, node):
            self._report(id, node)

    def _restart(self, node: Any) -> bool:
        spec = str(node.gateway.spec)
        try:
            if spec not in self.unreachable:
                self._clone(node)
                return True
        except (OSError, EOFError, HostNotFound, RemoteError):
            self.unreachable.add(spec)
        self._dsession.report_line(f"worker {node.gateway.id} cannot be started again")
        if not self._dsession.sched.collection_is_completed:
            # The scheduler would wait for this worker's collection for ever.
            self._dsession.triggershutdown()
        return False

    def _loop_once(self) -> None:
        dsession = self._dsession
        self._handle_event()
        if dsession._active_nodes or not self._has_lost or self._recall():
            return
        # xdist's loop ends with its last worker, whatever is still queued for it.
        while not dsession.queue.empty():
            event, arguments = dsession.queue.get()
            getattr(dsession, f"worker_{event}")(**arguments)
        dsession.triggershutdown()
        self._on_desertion()
        is_unfinished = dsession.sched.has_pending or not dsession.sched.collection_is_completed
        if is_unfinished and not dsession._session.testsfailed:
            # xdist would exit 0.
            dsession.shouldstop = dsession.shouldstop or DESERTED

    def _recall(self) -> bool:
        """Bring back a worker that was told to finish before a lost one's items were returned."""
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
