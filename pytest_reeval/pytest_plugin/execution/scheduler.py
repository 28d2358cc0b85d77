"""Running evals inside pytest's own loop over the items, several at once where that is safe.

An item's turn ends as soon as there is room for the next one. Its call and teardown then happen
during a later item's turn, and the last item before anything else waits for all of them.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import cast

import pytest

from pytest_reeval.attempt.io_loop import GRACE
from pytest_reeval.attempt.run_context import RunContext
from pytest_reeval.plan.attempts import PlannedAttempt
from pytest_reeval.pytest_plugin.capture.routing import Routing, current_test_set
from pytest_reeval.pytest_plugin.compat import suspension
from pytest_reeval.pytest_plugin.compat.pytest_internals import between_phases, will_skip
from pytest_reeval.pytest_plugin.execution.exclusive import Exclusive
from pytest_reeval.pytest_plugin.execution.item_run import ItemRun
from pytest_reeval.pytest_plugin.execution.patching import Patchers

MAX_QUEUED = 200
"""How many attempts may be set up and waiting for their harness, while others pass them."""


class Scheduler:
    def __init__(
        self,
        attempts: Mapping[pytest.Item, PlannedAttempt],
        run: RunContext,
        routing: Routing,
        concurrency: int,
        max_concurrent: Mapping[str, int],
        to_record: Callable[[ItemRun], None],
    ) -> None:
        self._attempts = attempts
        self._run = run
        self._routing = routing
        first = cast(pytest.Function, next(iter(attempts)))
        self._missing = suspension.what_is_missing(first) if concurrency > 1 else None
        self._concurrency = 1 if self._missing else concurrency
        self._max_concurrent = max_concurrent
        self._hand_in = to_record
        self._exclusive = Exclusive()
        patchers = Patchers()
        self._unsafe = {
            item: culprit
            for item, planned in attempts.items()
            if self._concurrency > 1
            and planned.eval.plan.options.concurrent is None
            and (culprit := patchers.of(cast(pytest.Function, item)))
            and not will_skip(item)
        }
        self._item_runs: dict[ItemRun, suspension.SuspendedItem | None] = {}

    def take_turn(self, item: pytest.Function, nextitem: pytest.Item | None) -> None:
        shares, session = self._can_share(item), item.session
        item_run = ItemRun(item, self._attempts[item], self._run, holds_output=shares)
        self._item_runs[item_run] = None
        try:
            self._routing.start()
            is_ready = item_run.set_up()
            self._wait_for_the_process()
            if not shares:
                return self._run_alone(item_run, nextitem)
            self._start(item_run, is_ready=is_ready)
            goes_on = (
                isinstance(nextitem, pytest.Function)
                and self._can_share(nextitem)
                and suspension.move_on(item, nextitem)
            )
            room = self._concurrency - 1 if goes_on else 0
            while landing := self._next_to_land(must=self._places_taken() > room):
                if landing.needs_agent:
                    self._start_with_agent(landing)
                    continue
                self._land(landing, nextitem, is_last=not goes_on and len(self._item_runs) == 1)
                if reason := session.shouldfail or session.shouldstop:
                    self.abort(str(reason))
        except BaseException:
            self.abort("the run was interrupted")
            raise
        finally:
            if not self._item_runs:
                self._exclusive.stop()
                self._routing.stop()

    def abort(self, reason: str) -> None:
        """Stop what is running, and let it tear down. What has finished keeps its result."""
        finished = {
            item_run
            for item_run, suspended in self._item_runs.items()
            if suspended and item_run.has_result
        }
        for item_run in self._item_runs.keys() - finished:
            item_run.cancel(reason)
        self._turn_loop(asyncio.ALL_COMPLETED, timeout=GRACE)
        # One that was in the middle of a phase is on pytest's stack, and must come off it first.
        for item_run in sorted(
            self._item_runs, key=lambda item_run: self._item_runs[item_run] is not None
        ):
            with suppress(pytest.exit.Exception):
                # With its parent for the next item, no wider scope is torn down yet.
                parent = cast(pytest.Item, item_run.item.parent)
                self._land(item_run, parent, is_last=False, calls=item_run in finished)

    def notes(self) -> Iterator[str]:
        """What keeps evals from running beside others."""
        if self._missing and len(self._attempts) > 1:
            yield (
                f"Attempts ran one at a time, as pytest {pytest.__version__} lacks what running "
                f"them at once relies on ({self._missing}). "
                "Use pytest -n, or upgrade pytest-reeval."
            )
        kept_apart = defaultdict(list)
        for item, culprit in self._unsafe.items() if len(self._attempts) > 1 else ():
            kept_apart[culprit].append(self._attempts[item].eval.group)
        for culprit, (first, *rest) in kept_apart.items():
            more = len(set(rest) - {first})
            yield (
                f"{first}{f' and {more} more' * bool(more)} ran alone, as {culprit} "
                "may patch the process. If it does not, set reeval(concurrent=True)."
            )

    def is_running(self, id: str) -> bool:
        return any(item_run.item.nodeid == id for item_run in self._item_runs)

    def stop_the_clocks(self) -> None:
        """Whoever is in a debugger must not come back to attempts that have timed out."""
        for item_run in self._item_runs:
            if item_run.state:
                item_run.state.calls.clock.pause()

    def _run_alone(self, item_run: ItemRun, nextitem: pytest.Item | None) -> None:
        if item_run.reports[0].passed:
            item_run.phase("call")
        if not item_run.needs_agent:
            return self._land(item_run, nextitem, is_last=True, calls=False)
        item_run.phase("teardown", nextitem=item_run.item.parent)
        item_run = self._with_agent(item_run)
        item_run.set_up()
        return self._land(item_run, nextitem, is_last=True)

    def _start(self, item_run: ItemRun, *, is_ready: bool) -> None:
        if is_ready:
            item_run.start_beside_others(self._exclusive)
        self._item_runs[item_run] = suspension.SuspendedItem(item_run.item)

    def _start_with_agent(self, item_run: ItemRun) -> None:
        suspended, self._item_runs[item_run] = self._item_runs[item_run], None
        assert suspended
        with suspended.resumed(is_last=False):
            item_run.phase("teardown", nextitem=item_run.item.parent)
        item_run = self._with_agent(item_run)
        with suspension.among_its_collectors(item_run.item):
            try:
                is_ready = item_run.set_up()
                self._wait_for_the_process()
            except BaseException:
                self._start(item_run, is_ready=False)
                raise
            self._start(item_run, is_ready=is_ready)

    def _with_agent(self, refused: ItemRun) -> ItemRun:
        del self._item_runs[refused]
        self._item_runs[item_run := refused.with_agent()] = None
        return item_run

    def _can_share(self, item: pytest.Item) -> bool:
        planned = self._attempts.get(item)
        if planned is None or self._concurrency == 1:
            return False
        return planned.eval.plan.options.concurrent is not False and item not in self._unsafe

    def _places_taken(self) -> int:
        """An attempt that waits for its harness's `max_concurrent` takes no other's place."""
        cells = (self._attempts[item_run.item].cell for item_run in self._item_runs)
        counts = Counter(cell.harness.name for cell in cells if cell)
        queued = sum(max(0, counts[name] - most) for name, most in self._max_concurrent.items())
        return len(self._item_runs) - min(queued, MAX_QUEUED)

    def _next_to_land(self, *, must: bool) -> ItemRun | None:
        while True:
            self._wait_for_the_process()
            for item_run in self._item_runs:
                if item_run.task is None or item_run.task.done():
                    return item_run
            # Even with room to spare, a turn of the loop gets the newest body going.
            self._turn_loop(asyncio.FIRST_COMPLETED, timeout=None if must else 0)
            if not must and not self._exclusive.is_held:
                return None

    def _wait_for_the_process(self) -> None:
        """No fixture is set up or torn down while a body has the process patched."""
        while self._exclusive.is_held and self._running():
            self._turn_loop(asyncio.FIRST_COMPLETED, timeout=None)

    def _running(self) -> dict[asyncio.Task[BaseException | None], ItemRun]:
        return {each.task: each for each in self._item_runs if each.task and not each.task.done()}

    def _turn_loop(self, until: str, timeout: float | None) -> None:
        if tasks := self._running():
            task, item_run = next(iter(tasks.items()))
            with between_phases(item_run.item.config), current_test_set(item_run.item):
                waiting = asyncio.wait(tasks, timeout=timeout, return_when=until)
                task.get_loop().run_until_complete(waiting)

    def _land(
        self, item_run: ItemRun, nextitem: pytest.Item | None, *, is_last: bool, calls: bool = True
    ) -> None:
        suspended, self._item_runs[item_run] = self._item_runs[item_run], None
        with suspended.resumed(is_last=is_last) if suspended else nullcontext():
            if calls and item_run.reports[0].passed:
                item_run.phase("call")
            item_run.phase("teardown", nextitem=nextitem)
        del self._item_runs[item_run]
        suspension.release(item_run.item)
        self._hand_in(item_run)
