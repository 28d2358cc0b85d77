"""What the coordinator is told of a plan. It is plain data, since it may come from a worker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from pydantic import BaseModel, ConfigDict

from pytest_reeval.history.options import Artifacts
from pytest_reeval.models.budget import Spend
from pytest_reeval.plan.attempts import Key, PlannedAttempt, outline
from pytest_reeval.plan.config import DEFAULT_USD
from pytest_reeval.plan.previous_run import PreviousRun
from pytest_reeval.plan.project import Project
from pytest_reeval.results.record import AttemptRecord, Eval, Run
from pytest_reeval.results.versions import FINGERPRINT_VERSION
from pytest_reeval.run.likely_spend import LikelySpend


class RunPlan(BaseModel):
    model_config = ConfigDict(defer_build=True)

    root: str
    """The project's folder, on the coordinator's machine."""

    profile: str | None
    runs: int | None
    flags: dict[str, str | float | bool]
    resume_flags: dict[str, str | float | bool]
    early_stop: bool
    concurrency: int
    debug_keep: int
    notes: list[str]

    secret_variables: list[str]
    history: str
    recording: Artifacts | None
    """What to copy to the history at the end, if the run records itself."""

    usd: float
    usd_is_stated: bool
    tokens: int | None
    duration: float | None

    evals: list[Eval]
    fingerprint_version: int = FINGERPRINT_VERSION

    attempts: dict[str, Key]
    """By node id."""

    skipped: set[str]
    """The node ids of the slots that are known to be skipped."""

    max_concurrent: dict[str, int]
    """By the harness's name. Where evals differ, the lowest."""

    unmetered: set[str]
    """The names of the harnesses whose use the budget does not see."""

    questions: dict[str, list[dict[str, Any]]]
    analysis: dict[str, Any] | None
    gateways: list[str]
    prices: dict[str, dict[str, Any]]

    resumes: Run | None = None
    """The run that this one goes on with, without its evals."""

    finished: list[AttemptRecord] = []
    """The attempts which that run has made already."""

    graded: set[str] = set()
    """The node ids of the attempts whose stored work is graded, if it can be restored."""

    regrade_of: str | None = None

    likely: dict[tuple[str, str], LikelySpend] = {}
    """By the eval's id and the cell's key. Only a dry run has it."""

    collected: dict[str, dict[str, list[str]]] = {}
    """As in the record."""

    @classmethod
    def of(
        cls,
        project: Project,
        attempts: Mapping[str, PlannedAttempt],
        notes: Sequence[str],
        skipped: Iterable[str] = (),
    ) -> RunPlan:
        cases = dict.fromkeys(planned.eval for planned in attempts.values())
        plans = dict.fromkeys(case.plan for case in cases)
        harnesses = (cell.harness for plan in plans for cell in plan.cells)
        limits = {(h.name, h.max_concurrent) for h in harnesses if h.max_concurrent}
        recipes = (cell.recipe for plan in plans for cell in plan.cells)
        budget, history = project.budget, project.config.history
        return cls(
            root=str(project.root),
            profile=project.profile_name,
            runs=project.flags.runs,
            flags=project.flags.recorded(),
            resume_flags=project.flags.for_a_resume(),
            early_stop=project.flags.early_stop,
            concurrency=project.concurrency,
            debug_keep=project.config.debug.keep,
            notes=list(notes),
            secret_variables=sorted({s.variable for recipe in recipes for s in recipe.secrets()}),
            history=history.dir,
            recording=history.artifacts if project.records_itself else None,
            usd=budget.usd or DEFAULT_USD,
            usd_is_stated=budget.usd is not None,
            tokens=budget.tokens,
            duration=budget.duration,
            evals=outline(attempts),
            attempts={id: planned.key for id, planned in attempts.items()},
            skipped={*skipped, *(id for id, planned in attempts.items() if not planned.cell)},
            max_concurrent=dict(sorted(limits, reverse=True)),
            unmetered={
                cell.harness.name
                for plan in plans
                for cell in plan.cells
                if not any(route.is_metered for route in cell.recipe.routes)
            },
            questions={
                case.id: [question.model_dump(mode="json") for question in case.plan.questions]
                for case in cases
                if case.plan.questions
            },
            analysis=project.analysis.model_dump(mode="json") if project.analysis else None,
            gateways=[gateway.kind for gateway in project.gateways],
            prices={name: price.model_dump() for name, price in project.config.prices.items()},
        )

    def spend_of(self, attempt: AttemptRecord) -> Spend:
        """What such an attempt takes of the budget."""
        parts = [(attempt.judge_cost_usd, attempt.judge_usage)]
        if attempt.cell.rsplit("/", 2)[0] not in self.unmetered:
            parts.append((attempt.cost_usd, attempt.usage))
        spends = (Spend.of(usd, usage.total, usage.output) for usd, usage in parts if usage)
        return reduce(Spend.plus, spends, Spend())

    def mean_spend(self, attempts: Sequence[AttemptRecord]) -> Spend:
        return Spend().plus(reduce(Spend.plus, map(self.spend_of, attempts)), 1 / len(attempts))

    def follow(self, earlier: PreviousRun, attempts: Mapping[str, PlannedAttempt]) -> None:
        if not earlier.resumes:
            self.regrade_of = earlier.stored.id
            earlier.lend_harnesses(self.evals)
            earlier.note_same_evals(self.evals)
            return
        self.notes += earlier.check_unchanged(self.evals, attempts.values())
        earlier.keep_version(self.evals)
        self.resumes = earlier.stored.run.model_copy(update={"evals": [], "families": []})
        done = {
            id: attempt
            for id, planned in attempts.items()
            if (attempt := earlier.finished(planned))
        }
        self.finished = [attempt.model_copy(update={"id": id}) for id, attempt in done.items()]
        self.graded = {id for id, planned in attempts.items() if earlier.work(planned)}
