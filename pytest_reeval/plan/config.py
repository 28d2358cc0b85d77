"""What a project's config holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from pytest_reeval.history.options import HistoryOptions, RecordMode
from pytest_reeval.judge.options import JudgeOptions
from pytest_reeval.judge.questions import AnalysisOptions
from pytest_reeval.plan.options import Options, Texts
from pytest_reeval.spec.declared import Cascading, Declared, must
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS
from pytest_reeval.spec.models import Gateways, Price
from pytest_reeval.spec.values import Count, Duration, Name

DEFAULT_USD = 25.0


class Budget(Cascading):
    attempts: Count | None = None
    duration: Duration | None = None
    tokens: Count | None = None
    usd: Annotated[
        Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)] | None,
        must("be a number of dollars above 0"),
    ] = None


class VariantLimit(Declared):
    max_variants: Count


class Limit(Declared):
    """How a profile narrows each eval that does not `pin` the key."""

    runs: Count | None = None
    compare: Annotated[
        Literal[False] | VariantLimit | None, must("be false, or a cap such as {max_variants: 1}")
    ] = None
    harness: Texts | None = None


class Profile(Declared):
    defaults: Options = Options.model_construct()
    limit: Limit = Limit.model_construct()
    judge: JudgeOptions = JudgeOptions.model_construct()
    budget: Budget = Budget.model_construct()
    tags: Texts = ()
    gateway: Gateways | None = None
    record: RecordMode | None = None

    hints: ClassVar[Mapping[str, str]] = {
        "runs": 'Put it under "defaults" to fill a gap, or under "limit" to cap every eval.',
        "harness": 'Put it under "defaults" to fill a gap, or under "limit" to keep only some.',
        "compare": 'Did you mean "limit.compare"?',
    }


def _for_ci_and_local(value: object) -> object:
    return {"ci": value, "local": value} if isinstance(value, str) else value


class DefaultProfile(Declared):
    ci: Name | None = None
    local: Name | None = None


class Debug(Declared):
    keep: Count = 20
    trace_buffer_mb: Count = 8


class Config(Options):
    concurrency: Count | None = None
    budget: Budget = Budget.model_construct()
    profiles: dict[Name, Profile] = Field(default_factory=dict)
    default_profile: Annotated[DefaultProfile, BeforeValidator(_for_ci_and_local)] = (
        DefaultProfile.model_construct()
    )
    gateway: Gateways = DEFAULT_GATEWAYS
    prices: dict[str, Price] = Field(default_factory=dict)
    analysis: AnalysisOptions = AnalysisOptions.model_construct()
    record: RecordMode = "ci"
    history: HistoryOptions = HistoryOptions.model_construct()
    debug: Debug = Debug.model_construct()
