"""The record of a run. Other programs read it, so fields are added and never changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator
from pydantic.alias_generators import to_camel

from pytest_reeval.common.usage import Usage
from pytest_reeval.results.statistics import Verdict

SCHEMA_VERSION = 1

STOPPED = "stopped by the budget"

Outcome = Literal["pass", "fail", "infra_error", "skipped"]
Role = Literal["control", "variant", "oracle", "canary", "idle"]
SkipCause = Literal["skip", "todo", "budget", "early_stop", "cancelled"]
ClaimKind = Literal["summary", "cause", "anomaly", "action"]
Status = Literal["complete", "interrupted", "budget"]
Proof = Literal["oracle", "canary", "idle"]

PROOFS: dict[str, tuple[Proof, ...]] = {
    "oracle": ("oracle",),
    "canary": ("canary",),
    "validate": ("oracle", "canary", "idle"),
}
"""The built-in profiles, and the scripted agents that each one tries on an eval."""


class Recorded(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, defer_build=True
    )


class Tokens(Recorded):
    """`input` leaves out cached tokens, and `reasoning` is a part of `output`."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int

    @classmethod
    def of(cls, usage: Usage | None) -> Tokens | None:
        return cls(**asdict(usage)) if usage else None

    @property
    def total(self) -> int:
        return Usage(**dict(self)).total


class Check(Recorded):
    label: str
    status: Literal["pass", "fail", "caught"]
    """A failure that the eval caught gates nothing."""

    soft: bool = False
    message: str | None = None


class Problem(Recorded):
    kind: Literal["assertion", "judge", "timeout", "exception", "eval", "infra"]
    """`eval` is a mistake in the eval. Like `infra`, it says nothing about the agent."""

    message: str
    code: str | None = None

    doubt: str | None = None
    """Set on an infra error that the agent may have caused: a few words, as "out of memory"."""


class Skip(Recorded):
    cause: SkipCause
    reason: str

    @property
    def cuts_short(self) -> bool:
        """Whether the attempt was wanted, and the run did not come to it."""
        return self.cause in ("budget", "cancelled")


class TurnRecord(Recorded):
    prompt: str
    text: str
    status: Literal["completed", "error", "aborted"]
    duration_ms: int
    usage: Tokens | None
    cost_usd: float | None
    model: str | None

    is_whole: bool = False
    """It was finished, and its patch is neither cut short nor masked."""

    unrecorded: list[str] = []
    """What it left that no patch holds: ignored paths, commits, a running process."""


class Judgement(Recorded):
    question: str
    score: float
    threshold: float
    reason: str
    model: str
    served_model: str | None
    retries: int


class ChangedFile(Recorded):
    path: str
    status: str


class Traffic(Recorded):
    policy: str
    allowed: list[str]
    contacted: list[str]
    blocked: list[str]


class AttemptRecord(Recorded):
    id: str
    """The pytest item's node id."""

    cell: str
    n: int
    outcome: Outcome
    error: Problem | None = None
    skip: Skip | None = None
    xfail: bool = False
    """It failed under pytest's own `xfail`."""

    folder: str | None = None
    """Below the run's folder, and below its debug folder."""

    work_of: str | None = None
    """The folder of the replaced attempt whose agent's work a resume graded as this attempt. Both
    state that agent's usage and cost, which were paid once."""

    started_at: datetime | None = None
    duration_ms: int | None = None
    checks: list[Check] = []
    turns: list[TurnRecord] = []
    judgements: list[Judgement] = []
    observations: dict[str, JsonValue] = {}
    changed_files: list[ChangedFile] = []

    agent_ms: int | None = None
    usage: Tokens | None = None
    cost_usd: float | None = None
    """The agent's. The judge's is apart, so that it does not blur a comparison of effort."""

    judge_cost_usd: float | None = None
    judge_usage: Tokens | None = None

    estimate_usd: float = 0
    """The part of both costs that is an upper estimate, for replies that were cut off."""

    models: list[str] = []
    """Those that did the agent's work, as the provider names them. A subagent's own is left out."""

    other_models: list[str] = []
    """Those of them that stood in for the one that was asked for."""

    tool_calls: int | None = None
    used: list[str] = []
    """The skills and MCP servers that the agent used: "skill review", "mcp docs"."""

    offered: list[str] = []
    """The same, of all that it had."""

    failing: list[str] = []
    """The same, of the MCP servers whose every call failed."""

    egress: Traffic | None = None
    engine: str | None = None
    """The one that it ran on, if its sandbox has several."""

    image: str | None = None
    first_engine_image: str | None = None
    """Each engine builds an image of its own. This one stands for them all in a fingerprint."""

    environment_digest: str | None = None
    agent_version: str | None = None

    @property
    def counted(self) -> bool:
        """Whether it is a verdict on the agent."""
        return self.outcome in ("pass", "fail") and not self.is_mistake

    @property
    def is_mistake(self) -> bool:
        return self.error is not None and self.error.kind == "eval"

    @property
    def doubt(self) -> str | None:
        """What happened to it, if that may have been the agent's doing or may not."""
        if self.skip and self.skip.cause == "budget" and self.turns and self.cost_usd != 0:
            # The attempts that the budget ends are the long ones, which may fail more often.
            return STOPPED
        return self.error.doubt if self.error else None

    @model_validator(mode="after")
    def _mark_doubt_of_earlier_releases(self) -> Self:
        if self.error and self.error.code == "OUT_OF_MEMORY" and self.turns:
            self.error.doubt = self.error.doubt or "out of memory"
        return self


class Interval(Recorded):
    lo: float
    hi: float


class Count(Recorded):
    passed: int = Field(serialization_alias="pass", validation_alias="pass")
    counted: int


class CheckContrast(Recorded):
    label: str
    control: Count
    variant: Count
    kind: Literal["discriminates", "both-pass", "both-fail", "mixed"]


class Effort(Recorded):
    """Medians."""

    control: float
    variant: float
    p: float | None
    verdict: Literal["more", "fewer", "can't tell yet"]


class Lift(Recorded):
    vs: str
    control: Count
    variant: Count
    points: float
    interval: Interval
    """95%, in percentage points."""

    method: str
    p: float
    verdict: Verdict
    runs_to_settle: int | None = None
    effort: dict[str, Effort] = {}
    checks: list[CheckContrast] = []

    points_range: Interval | None = None
    """With doubtful attempts: the points if they all went against the variant, and all for it."""

    is_mixed: bool = False
    """Another model did some of the work in its arms, so it has no verdict."""

    @property
    def was_stopped(self) -> bool:
        return self.method == "confidence-sequence"

    @property
    def counts(self) -> str:
        return (
            f"{self.variant.passed} of {self.variant.counted} passed, "
            f"against the control's {self.control.passed} of {self.control.counted}"
        )


class Counts(Recorded):
    attempts: int = 0
    passed: int = Field(default=0, serialization_alias="pass", validation_alias="pass")
    fail: int = 0
    infra_error: int = 0
    skipped: int = 0

    doubts: dict[str, int] = {}
    """How many of the attempts are doubtful, by what happened to them."""

    @property
    def doubtful(self) -> int:
        return sum(self.doubts.values())

    @property
    def plain_errors(self) -> int:
        """The infra errors that are not doubtful."""
        return self.infra_error - self.doubtful + self.doubts.get(STOPPED, 0)


class Gate(Recorded):
    """What a cell must show."""

    kind: Literal["all", "pass_rate", "must_fail", "none"]
    pass_rate: float | None = None
    not_worse: bool = False
    min_lift: float | None = None

    shared_by: int = 1
    """How many variants of the run have a `not_worse` gate, and so share its 5% of false alarms."""

    no_baseline: str | None = None
    """Why a lift that was to be gated on cannot be measured, which fails the gate."""

    @property
    def on_lift(self) -> bool:
        return self.not_worse or self.min_lift is not None


class Cell(Counts):
    """One harness in one environment and sandbox."""

    key: str
    harness: str
    environment: str | None
    sandbox: str
    limits: dict[str, str | int | float] = {}
    """The sandbox's `memory`, `cpus` and `pids`, where it has them. They can move a score."""

    role: Role | None = None
    gate: Gate
    runs: int
    selected: int = 0
    """How many of its runs this run took on."""

    selected_runs: list[int] | None = None
    """Which ones, if not all."""

    partial: bool = False
    lift_ungated: bool = False
    """It declares a gate on the lift, which the selection left too little to decide."""

    differences: list[str] = []
    """How a variant's environment differs from the control's."""

    fingerprint: dict[str, str] = Field(default_factory=dict)
    """A digest or a name for each part that can change between runs: eval, harness, agentVersion,
    sandbox, environment, image and judge. A part that is not known is left out."""

    counted: int = 0
    pass_rate: float | None = None
    interval: Interval | None = None

    rate_range: Interval | None = None
    """With doubtful attempts: the pass rate if they all failed, and if they all passed."""

    pass_at_k: float | None = None
    pass_all_k: float | None = None
    """With k the smaller of 3 and the number counted."""

    k: int | None = None
    cost_usd: float | None = None
    outcome: Outcome = "skipped"
    gate_failure: str | None = None

    undecided: str | None = None
    """What the doubtful attempts leave open, or the arms' being answered by several models."""

    other_models: dict[str, int] = {}
    """Each model that stood in for the one asked for, and in how many attempts that count."""

    runs_to_confirm: int | None = None
    """Set if the variant looks worse, but among so many gated ones that may be chance."""

    lift: Lift | None = None
    flags: list[str] = Field(default_factory=list)
    """What makes a variant's lift mean less than it seems to."""

    @property
    def name(self) -> str:
        return f"{self.harness} / {self.environment}" if self.environment else self.harness


class Reply(Recorded):
    """A model's answer about one attempt, or its vote on a pair."""

    attempts: list[str]
    answer: str
    reasons: list[str]


class Answers(Recorded):
    question: str
    across: list[str] = []
    model: str
    replies: list[Reply] = []
    error: str | None = None


class Eval(Recorded):
    id: str
    group: str
    """The id without the case. The cases of a group are scored together, if they `pool`."""

    case: str | None = None
    pool: bool = True
    tags: list[str] = []
    comparisons: int = 1
    """How many variant cells were declared, which the verdicts are corrected for."""

    outcome: Outcome = "skipped"
    cells: list[Cell]
    attempts: list[AttemptRecord] = Field(default_factory=list)

    replaced: list[AttemptRecord] = Field(default_factory=list)
    """The attempts that a resume made again. They count in the run's cost alone."""

    answers: list[Answers] = Field(default_factory=list)


class Family(Recorded):
    """The cases of one eval, pooled."""

    id: str
    cases: list[str]
    cells: list[Cell]
    outcome: Outcome


class Summary(Counts):
    evals: int = 0
    cost_usd: float | None = None
    """All that the run paid, with its resumes."""

    estimate_usd: float = 0


class Hint(Recorded):
    """What a rule found in the evals themselves. The text is of the first of them."""

    rule: str
    evals: list[str]
    text: str
    fix: str


class Citation(Recorded):
    id: str
    """In the run's digest: F1 is a fact, and E1 evidence from an attempt."""

    about: str
    quote: str
    attempt: str | None = None


class Claim(Recorded):
    kind: ClaimKind
    text: str
    cites: list[Citation]


class Analysis(Recorded):
    """A model's explanation of the run, without the claims that the run does not bear out."""

    model: str
    key: str
    """A hash of the model's name and of all that it was shown."""

    claims: list[Claim] = []
    dropped: int = 0
    cost_usd: float | None = None
    error: str | None = None
    error_code: str | None = None


class Shortfall(Recorded):
    """A cap of the budget that is too low for the next attempt, even with nothing spent."""

    cap: Literal["usd", "tokens"]
    allowed: float

    needed: float
    """An estimate, for that one attempt."""


class Run(Recorded):
    kind: Literal["reeval-run"] = "reeval-run"
    schema_version: int = SCHEMA_VERSION
    run_id: str
    status: Status = "interrupted"
    stop_reason: str | None = None
    shortfall: Shortfall | None = None
    started_at: datetime
    ended_at: datetime | None = None
    """None while the run is live, and for ever if it was killed."""

    git_sha: str | None = None
    git_branch: str | None = None
    git_dirty: bool | None = None
    """Whether there were uncommitted changes, which worktree.patch holds. None if unknown."""

    secret_variables: list[str] = []
    """The names of the declared secrets, and never their values."""

    profile: str | None = None
    runs: int | None = None
    """What --reeval-runs said."""

    flags: dict[str, str | float | bool] = {}
    """The other flags that shaped the plan. Of base-url it has only that one was given."""

    resume_flags: dict[str, str | float | bool] = {}
    """Those that hold again on a resume, though not on a regrade, such as budget-usd."""

    fingerprint_version: int = 1
    """How its cells' fingerprints were made. Digests of two versions cannot be compared."""

    collected: dict[str, dict[str, list[str]]] = {}
    """By file and then by eval, the keys of the cells that there were, selected or not. It has only
    the files that were collected whole."""

    early_stop: bool = False
    regrade_of: str | None = None
    """The run whose recorded work this one graded again."""

    other_cost_usd: float = 0
    """What no attempt in the record paid: questions, the analysis, and attempts that were lost."""

    summary: Summary = Summary.model_construct()
    evals: list[Eval] = []
    families: list[Family] = []
    notes: list[str] = []
    hints: list[Hint] = []
    analysis: Analysis | None = None

    @property
    def attempts(self) -> Iterator[AttemptRecord]:
        return (attempt for each in self.evals for attempt in each.attempts)

    @property
    def paid_attempts(self) -> Iterator[AttemptRecord]:
        """With those that a resume replaced. Work that was graded again has no agent's cost."""
        for each in self.evals:
            for attempt in (*each.replaced, *each.attempts):
                is_paid = self.regrade_of or attempt.work_of
                yield attempt.model_copy(update={"cost_usd": 0}) if is_paid else attempt
