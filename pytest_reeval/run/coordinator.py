"""The one owner of a run: admission, the budget, the gates and the record.

In one process its seat is called directly. Under xdist each worker has a seat, over execnet.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from pytest_reeval.analysis.hints import hints
from pytest_reeval.analysis.recent_runs import RecentRuns
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.history import git
from pytest_reeval.history.recorder import RunRecorder
from pytest_reeval.history.stored import StoredRun, load, records
from pytest_reeval.plan.project import read_variables
from pytest_reeval.results.gates import Ruling
from pytest_reeval.results.record import AttemptRecord, Run, Skip
from pytest_reeval.results.render import as_markdown
from pytest_reeval.results.scoring import score_run
from pytest_reeval.results.store import Store, attempt_folder, new_run_id, writing
from pytest_reeval.run.budget.allowance import Allowance
from pytest_reeval.run.budget.forecast import Kinds
from pytest_reeval.run.budget.ledger import Ledger
from pytest_reeval.run.budget.payments import Payments
from pytest_reeval.run.files import RunFiles, set_aside
from pytest_reeval.run.gate_tracker import Scoreboard
from pytest_reeval.run.once import OnceRegistry
from pytest_reeval.run.run_plan import RunPlan
from pytest_reeval.run.snapshots import Snapshots
from pytest_reeval.spec.values import show_seconds

UNSAVED = "its results cannot be saved"
DELETED = "some of the run's files were deleted while it ran, and have been written again"


@dataclass
class Running:
    since: float
    harness: str
    step: str = ""
    has_body_ended: bool = False


class Coordinator:
    def __init__(self, plan: RunPlan, say: Callable[[str], None]) -> None:
        self.plan = plan
        self.store = Store(Path(plan.root))
        self.say = say
        self.ledger = Ledger(tokens=plan.tokens, usd=plan.usd, say=say)
        self.allowance = Allowance(plan, self.ledger, self._kinds)
        self.once_registry = OnceRegistry()
        self.scoreboard = Scoreboard(plan)
        self.run: Run | None = None
        self.recorder: RunRecorder | None = None
        self.running: dict[str, Running] = {}
        self.ended: set[str] = set()
        self.snapshots = Snapshots()

        self.rulings: deque[Ruling] = deque()
        """Those that pytest has yet to be told."""

        self.halted: str | None = None
        """Why no more attempts are to start, if not for the budget."""

        self.unsaved: ReevalError | None = None
        """Why some of the run is not on disk."""

        self._has_saved_record = False
        self._over_budget: str | None = None
        self._first_start: float | None = None
        self._room = asyncio.Condition()
        self._filing: set[asyncio.Task[None]] = set()

    async def begin(self, notes: Iterable[str]) -> None:
        """Preflight is over, so there will be a record."""
        run = self.run or self._open_record()
        run.notes = list(dict.fromkeys([*run.notes, *notes]))

    def _open_record(self) -> Run:
        plan, root = self.plan, self.store.root
        run = plan.resumes or self._new_run()
        run.status, run.stop_reason, run.ended_at = "interrupted", None, None
        run.hints, run.analysis, run.resume_flags = [], None, plan.resume_flags
        run.evals, run.notes = plan.evals, list(dict.fromkeys([*run.notes, *plan.notes]))
        self.store.create()
        with writing(self.store.home):
            recorder = RunRecorder(self.store, run, root / plan.history, read_variables(root))
            with recorder.opening():
                self._payments = Payments(self.store.folder(run.run_id))
                opening = self._carry_on(run) if plan.resumes else None
                self.store.save_run(run)
                self._payments.forget()
                self._files = RunFiles(self.store, run, len(plan.attempts))
        self.run, self.recorder = run, recorder
        if opening:
            self.say(opening)
        else:
            recorder.note_uncommitted_changes()
        return run

    def _carry_on(self, run: Run) -> str:
        """Take over what the run has so far, and say what it may spend."""
        plan, earlier = self.plan, load(self.store.record(run.run_id), is_live=False).run
        self._check_not_overtaken(earlier)
        run.other_cost_usd += self._payments.take_lost(earlier.attempts)
        set_aside(self.store, earlier, run, {plan.attempts[each.id] for each in plan.finished})
        return self.allowance.carry_on(run, earlier)

    def _check_not_overtaken(self, earlier: Run) -> None:
        """The run was read before it was locked, and preflight may have taken minutes."""
        run_id, attempts = earlier.run_id, earlier.attempts
        known = sum(a.outcome in ("pass", "fail") for a in self.plan.finished)
        if sum(a.outcome in ("pass", "fail") for a in attempts) > known:
            message = f"run {run_id} was resumed by another process meanwhile. See: reeval status"
            raise ReevalError(Code.RUN_LIVE, message)

    def _new_run(self) -> Run:
        plan, started_at = self.plan, datetime.now(UTC)
        sha, branch = git.head(self.store.root)
        earlier = records(self.store, self.store.root / plan.history)
        return Run(
            run_id=new_run_id(started_at, sha, earlier),
            started_at=started_at,
            git_sha=sha,
            git_branch=branch,
            secret_variables=plan.secret_variables,
            profile=plan.profile,
            runs=plan.runs,
            flags=plan.flags,
            collected=plan.collected,
            early_stop=plan.early_stop,
            regrade_of=plan.regrade_of,
            fingerprint_version=plan.fingerprint_version,
        )

    async def admit(self, id: str, *, runs_agent: bool) -> Skip | None:
        """An attempt comes a second time if its stored work has been given up."""
        cell = self.scoreboard.cell(id)
        assert cell
        await self._leave(id)
        limit = self.plan.max_concurrent.get(cell.harness)

        def has_room() -> bool:
            busy = Counter(r.harness for r in self.running.values() if not r.has_body_ended)
            return not limit or busy[cell.harness] < limit

        async with self._room:
            await self._room.wait_for(has_room)
        self._first_start = self._first_start or time.monotonic()
        if skip := self._reason_to_skip(id, runs_agent):
            return skip
        self.running[id] = running = Running(
            time.monotonic(), cell.harness, "waiting for the budget"
        )
        # Work that is paid for needs no turn, and says nothing of what an attempt costs.
        if runs_agent:
            await self.ledger.admit(id, self._kinds(id))
        running.since = time.monotonic()
        if skip := self._reason_to_skip(id, runs_agent):
            self.ledger.end(id, is_finished=False)
        return skip

    async def release_harness(self, id: str) -> None:
        """Stop counting an attempt whose body has ended against its harness's `max_concurrent`.

        This cannot wait for the attempt's record. pytest may be in the next item's fixture, which
        waits for this place, and the record is made only after that fixture has returned.
        """
        if running := self.running.get(id):
            running.has_body_ended = True
            async with self._room:
                self._room.notify_all()

    async def _leave(self, id: str) -> None:
        if self.running.pop(id, None):
            async with self._room:
                self._room.notify_all()

    def note_payment(self, attempt: str, usd: float) -> None:
        with self._saving(), _despite_deletion():
            self._payments.add(attempt, usd)

    def _kinds(self, id: str) -> Kinds:
        case, cell = self.scoreboard.case(id), self.scoreboard.cell(id)
        assert cell
        return (case.id, cell.key), (case.group, cell.key), cell.harness

    def _reason_to_skip(self, id: str, runs_agent: bool) -> Skip | None:
        elapsed = time.monotonic() - (self._first_start or 0)
        if self.halted or id in self.ended:
            return Skip(cause="cancelled", reason=self.halted or "cancelled")
        if self.scoreboard.is_decided(id):
            return Skip(cause="early_stop", reason="early stop: the compare is decided")
        if self.ledger.refusal and runs_agent:
            return Skip(cause="budget", reason=self.ledger.refusal)
        if self.plan.duration and elapsed > self.plan.duration:
            limit = show_seconds(self.plan.duration)
            reason = f"budget.duration of {limit} has passed. Raise it to finish the run."
            return Skip(cause="budget", reason=reason)
        return None

    async def finish(self, attempt: AttemptRecord, files: Mapping[str, bytes]) -> None:
        if attempt.id in self.ended:
            return
        self.ended.add(attempt.id)
        # Ctrl-C cancels the caller, and an attempt that reaches the disk must reach the record.
        self._filing.add(filing := asyncio.create_task(self._file(attempt, files)))
        filing.add_done_callback(self._filing.discard)
        await asyncio.shield(filing)

    async def _file(self, attempt: AttemptRecord, files: Mapping[str, bytes]) -> None:
        assert self.run
        attempt.folder = attempt_folder(*self.plan.attempts[attempt.id])
        self.ledger.end(attempt.id, is_finished=attempt.counted)
        if self.unsaved and attempt.skip and attempt.skip.cause == "budget":
            attempt.skip = Skip(cause="cancelled", reason=UNSAVED)
        with self._saving(), _despite_deletion():
            await asyncio.to_thread(self._files.save_attempt, attempt, files)
            if not self.store.record(self.run.run_id).exists():
                self._restore()
        for ruling in self.scoreboard.add(attempt):
            skip = ruling.attempt.skip
            if skip and skip.cause == "budget" and not self._over_budget:
                # A run that exits 1 must show a failure, so the first to be cut carries it.
                self._over_budget = skip.reason
                ruling = replace(ruling, failure=f"the budget stopped the run: {skip.reason}")
            self.rulings.append(ruling)
        await self._leave(attempt.id)

    def _restore(self) -> None:
        assert self.run
        if self._files.restore() and DELETED not in self.run.notes:
            self.run.notes.append(DELETED)
        if not self.store.record(self.run.run_id).exists():
            assert self.recorder
            self.recorder.stay_live()
            self.store.save_run(self.run)

    async def conclude(self) -> None:
        """Make the last rulings, and write the record."""
        if not (run := self.run):
            return
        await asyncio.gather(*self._filing)
        # A resumed run that is cut short again may not have come to all that it had finished.
        for attempt in self.plan.finished:
            await self.finish(attempt, {})
        self.rulings += self.scoreboard.release_all()
        order = {id: index for index, id in enumerate(self.plan.attempts)}
        for case in run.evals:
            case.attempts.sort(key=lambda attempt: order[attempt.id])
        was_cancelled = any(a.skip and a.skip.cause == "cancelled" for a in run.attempts)
        if was_cancelled or self.unsaved or not self.scoreboard.is_complete:
            run.status, run.stop_reason = "interrupted", self.halted
        elif self._over_budget:
            run.status, run.stop_reason = "budget", self._over_budget
            self.allowance.conclude(run)
        else:
            run.status = "complete"
        if (overrun := self.ledger.overrun) and overrun not in run.notes:
            run.notes.append(overrun)
        run.other_cost_usd += self._payments.take_lost(run.attempts)
        score_run(run)
        run.hints = hints(*self.look_back(), only_new=True)
        if self.recorder:
            await asyncio.to_thread(self.recorder.settle)
        with self._saving():
            self._restore()
        self._files.make_room()
        self.save()
        self.store.prune_debug(self.plan.debug_keep)

    def look_back(self) -> tuple[StoredRun, RecentRuns]:
        assert self.run
        run, store = self.run, self.store
        stored = StoredRun(run, store.record(run.run_id), run.status)
        return stored, RecentRuns.before(run, store, store.root / self.plan.history)

    def save(self) -> None:
        assert self.run
        self.run.ended_at = datetime.now(UTC)
        with self._saving():
            # The record first, as it is all that a resume needs of a finished attempt.
            self.store.save_run(self.run)
            self._has_saved_record = True
            self._payments.forget()
            self._files.save_the_rest()
            self.store.save_summary(self.run.run_id, as_markdown(self.run))

    def what_was_saved(self) -> Iterator[str]:
        if self.unsaved and self._has_saved_record:
            yield "Nothing was sent after the first failed write. Every finished attempt is saved."
        elif self.unsaved:
            yield "The record could not be saved, so a resume makes the last attempts again."

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Nothing more is spent once its results cannot be kept."""
        assert self.run
        try:
            with writing(self.store.home):
                yield
        except ReevalError as error:
            self.unsaved, self.halted = error, UNSAVED
            self.ledger.close(ReevalError(Code.BUDGET_SPENT, UNSAVED))
            if not self._has_saved_record:
                self.run.status, self.run.stop_reason = "interrupted", self.halted


def _despite_deletion() -> AbstractContextManager[None]:
    """A folder may be deleted while it is written to. It is restored later, with the rest."""
    return suppress(FileNotFoundError, FileExistsError)
