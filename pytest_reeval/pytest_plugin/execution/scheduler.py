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
from pytest_reeval.attempt.run_context import Shared
from pytest_reeval.plan.attempts import Slot
from pytest_reeval.pytest_plugin.capture.routing import Routing, current_test_set
from pytest_reeval.pytest_plugin.compat import suspension
from pytest_reeval.pytest_plugin.compat.pytest_internals import between_phases, will_skip
from pytest_reeval.pytest_plugin.execution.exclusive import Exclusive
from pytest_reeval.pytest_plugin.execution.item_run import Flight
from pytest_reeval.pytest_plugin.execution.patching import Patchers

MAX_QUEUED = 200
"""How many attempts may be set up and waiting for their harness, while others pass them."""


class Scheduler:
    def __init__(
        self,
        slots: Mapping[pytest.Item, Slot],
        run: Shared,
        routing: Routing,
        concurrency: int,
        max_concurrent: Mapping[str, int],
        hand_in: Callable[[Flight], None],
    ) -> None:
        self._slots = slots
        self._run = run
        self._routing = routing
        first = cast(pytest.Function, next(iter(slots)))
        self._missing = suspension.what_is_missing(first) if concurrency > 1 else None
        self._concurrency = 1 if self._missing else concurrency
        self._max_concurrent = max_concurrent
        self._hand_in = hand_in
        self._exclusive = Exclusive()
        patchers = Patchers()
        self._unsafe = {
            item: culprit
            for item, slot in slots.items()
            if self._concurrency > 1
            and slot.eval.plan.options.concurrent is None
            and (culprit := patchers.of(cast(pytest.Function, item)))
            and not will_skip(item)
        }
        self._flights: dict[Flight, suspension.Parked | None] = {}

    def take_turn(self, item: pytest.Function, nextitem: pytest.Item | None) -> None:
        shares, session = self._can_share(item), item.session
        flight = Flight(item, self._slots[item], self._run, holds_output=shares)
        self._flights[flight] = None
        try:
            self._routing.start()
            is_ready = flight.set_up()
            self._wait_for_the_process()
            if not shares:
                return self._run_alone(flight, nextitem)
            self._start(flight, is_ready=is_ready)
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
                self._land(landing, nextitem, is_last=not goes_on and len(self._flights) == 1)
                if reason := session.shouldfail or session.shouldstop:
                    self.abort(str(reason))
        except BaseException:
            self.abort("the run was interrupted")
            raise
        finally:
            if not self._flights:
                self._exclusive.stop()
                self._routing.stop()

    def abort(self, reason: str) -> None:
        """Stop what is running, and let it tear down. What has finished keeps its result."""
        finished = {
            flight for flight, parked in self._flights.items() if parked and flight.has_result
        }
        for flight in self._flights.keys() - finished:
            flight.cancel(reason)
        self._turn_loop(asyncio.ALL_COMPLETED, timeout=GRACE)
        # One that was in the middle of a phase is on pytest's stack, and must come off it first.
        for flight in sorted(self._flights, key=lambda flight: self._flights[flight] is not None):
            with suppress(pytest.exit.Exception):
                # With its parent for the next item, no wider scope is torn down yet.
                parent = cast(pytest.Item, flight.item.parent)
                self._land(flight, parent, is_last=False, calls=flight in finished)

    def notes(self) -> Iterator[str]:
        """What keeps evals from running beside others."""
        if self._missing and len(self._slots) > 1:
            yield (
                f"Attempts ran one at a time, as pytest {pytest.__version__} lacks what running "
                f"them at once relies on ({self._missing}). "
                "Use pytest -n, or upgrade pytest-reeval."
            )
        kept_apart = defaultdict(list)
        for item, culprit in self._unsafe.items() if len(self._slots) > 1 else ():
            kept_apart[culprit].append(self._slots[item].eval.group)
        for culprit, (first, *rest) in kept_apart.items():
            more = len(set(rest) - {first})
            yield (
                f"{first}{f' and {more} more' * bool(more)} ran alone, as {culprit} "
                "may patch the process. If it does not, set reeval(concurrent=True)."
            )

    def is_running(self, id: str) -> bool:
        return any(flight.item.nodeid == id for flight in self._flights)

    def stop_the_clocks(self) -> None:
        """Whoever is in a debugger must not come back to attempts that have timed out."""
        for flight in self._flights:
            if flight.life:
                flight.life.calls.clock.pause()

    def _run_alone(self, flight: Flight, nextitem: pytest.Item | None) -> None:
        if flight.reports[0].passed:
            flight.phase("call")
        if not flight.needs_agent:
            return self._land(flight, nextitem, is_last=True, calls=False)
        flight.phase("teardown", nextitem=flight.item.parent)
        flight = self._with_agent(flight)
        flight.set_up()
        return self._land(flight, nextitem, is_last=True)

    def _start(self, flight: Flight, *, is_ready: bool) -> None:
        if is_ready:
            flight.start_beside_others(self._exclusive)
        self._flights[flight] = suspension.Parked(flight.item)

    def _start_with_agent(self, flight: Flight) -> None:
        parked, self._flights[flight] = self._flights[flight], None
        assert parked
        with parked.resumed(is_last=False):
            flight.phase("teardown", nextitem=flight.item.parent)
        flight = self._with_agent(flight)
        with suspension.among_its_collectors(flight.item):
            try:
                is_ready = flight.set_up()
                self._wait_for_the_process()
            except BaseException:
                self._start(flight, is_ready=False)
                raise
            self._start(flight, is_ready=is_ready)

    def _with_agent(self, refused: Flight) -> Flight:
        del self._flights[refused]
        self._flights[flight := refused.with_agent()] = None
        return flight

    def _can_share(self, item: pytest.Item) -> bool:
        slot = self._slots.get(item)
        if slot is None or self._concurrency == 1:
            return False
        return slot.eval.plan.options.concurrent is not False and item not in self._unsafe

    def _places_taken(self) -> int:
        """An attempt that waits for its harness's `max_concurrent` takes no other's place."""
        cells = (self._slots[flight.item].cell for flight in self._flights)
        counts = Counter(cell.harness.name for cell in cells if cell)
        queued = sum(max(0, counts[name] - most) for name, most in self._max_concurrent.items())
        return len(self._flights) - min(queued, MAX_QUEUED)

    def _next_to_land(self, *, must: bool) -> Flight | None:
        while True:
            self._wait_for_the_process()
            for flight in self._flights:
                if flight.task is None or flight.task.done():
                    return flight
            # Even with room to spare, a turn of the loop gets the newest body going.
            self._turn_loop(asyncio.FIRST_COMPLETED, timeout=None if must else 0)
            if not must and not self._exclusive.is_held:
                return None

    def _wait_for_the_process(self) -> None:
        """No fixture is set up or torn down while a body has the process patched."""
        while self._exclusive.is_held and self._running():
            self._turn_loop(asyncio.FIRST_COMPLETED, timeout=None)

    def _running(self) -> dict[asyncio.Task[BaseException | None], Flight]:
        return {each.task: each for each in self._flights if each.task and not each.task.done()}

    def _turn_loop(self, until: str, timeout: float | None) -> None:
        if tasks := self._running():
            task, flight = next(iter(tasks.items()))
            with between_phases(flight.item.config), current_test_set(flight.item):
                waiting = asyncio.wait(tasks, timeout=timeout, return_when=until)
                task.get_loop().run_until_complete(waiting)

    def _land(
        self, flight: Flight, nextitem: pytest.Item | None, *, is_last: bool, calls: bool = True
    ) -> None:
        parked, self._flights[flight] = self._flights[flight], None
        with parked.resumed(is_last=is_last) if parked else nullcontext():
            if calls and flight.reports[0].passed:
                flight.phase("call")
            flight.phase("teardown", nextitem=nextitem)
        del self._flights[flight]
        suspension.release(flight.item)
        self._hand_in(flight)
