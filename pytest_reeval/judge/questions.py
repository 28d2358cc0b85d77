"""Questions that a language model answers about finished attempts. They affect no outcome."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from pytest_reeval.common import default_models
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.judge.options import (
    STATE_HINTS,
    JudgeOptions,
    ModelOptions,
    State,
    is_decision_model,
    model_or,
    provider_of,
)
from pytest_reeval.spec.declared import Declared, Invalid, must
from pytest_reeval.spec.gateways import CustomHeaders, ModelGateway
from pytest_reeval.spec.models import Route
from pytest_reeval.spec.values import ONE_OR_MORE, Flag, Text

_STATE_OF_ONE = State.model_construct(turns="all", files=False, transcript=True)
# A pair is shown no final messages, so that a confident summary cannot win the vote.
_STATE_OF_A_PAIR = State.model_construct(turns="all", files=False, output=False)


class FakeAnalysis(Declared):
    """A stand-in for the model that answers questions. It calls no model.

    Args:
        vote: For a pair of attempts: "A", "B", "tie", or any other text, which picks the one side
            that shows it. For a single attempt: the choice to pick in place of the first.
        note: The text of each answer.

    Example:
        ```python
        import pytest

        from pytest_reeval import fake_analysis

        pytestmark = pytest.mark.reeval(question={"model": fake_analysis(vote="Ahoy")})
        ```
    """

    kind: Literal["fake-analysis"] = "fake-analysis"
    vote: Text = "tie"

    note: Text = "A fake model gave this answer."

    def __str__(self) -> str:
        return self.kind


def _can_write(model: object) -> object:
    if is_decision_model(model):
        raise Invalid(
            "is a decision model, which cannot write an answer",
            f'Use a language model, such as "{default_models.JUDGE}".',
        )
    return model


def _distinct(items: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(items)) < len(items):
        raise Invalid("has an entry twice")
    return items


class AnalysisOptions(ModelOptions):
    """The `analysis` option: which model explains a run."""

    model: Annotated[
        str | FakeAnalysis | None, model_or(FakeAnalysis), AfterValidator(_can_write)
    ] = None


class QuestionOptions(AnalysisOptions):
    """The `question` option: the defaults of every question."""

    state: State = State.model_construct()
    artifacts: Annotated[Flag | tuple[Text, ...], must("be true, false or a list of names")] = False

    hints: ClassVar[Mapping[str, str]] = STATE_HINTS | {
        key: f"Put {key} on an entry of questions." for key in ("across", "choices", "question")
    }

    @field_validator("state")
    @classmethod
    def _needs_no_workspace(cls, state: State) -> State:
        if state.contents:
            raise Invalid(
                "cannot set contents: questions are asked when the workspaces are gone",
                "Narrow state.diff to the files in question.",
                show_value=False,
            )
        return state


_Across = Annotated[
    tuple[Literal["environment", "harness"], ...],
    Field(min_length=1),
    ONE_OR_MORE,
    AfterValidator(_distinct),
    must('be "environment", "harness" or a list of both'),
]
_Choices = Annotated[
    tuple[Text, ...],
    Field(min_length=2),
    AfterValidator(_distinct),
    must('be a list of two or more different answers, such as ["yes", "no"]'),
]


class Question(QuestionOptions):
    """One entry of `questions`. It is asked of each attempt, or with `across` of each pair."""

    question: Text
    across: _Across | None = None
    choices: _Choices | None = None

    positional = ("question",)

    @model_validator(mode="after")
    def _votes_or_chooses(self) -> Self:
        if self.across and self.choices:
            raise Invalid(
                "sets both across and choices",
                "Drop choices to vote between pairs, or across to ask of each attempt.",
                show_value=False,
            )
        return self

    def resolved(
        self, defaults: QuestionOptions, analysis: AnalysisOptions, judge: JudgeOptions
    ) -> Self:
        """Return a copy with the model, the state and the artifacts that apply to this question."""
        state = self.state.over(defaults.state)
        state = state.over(_STATE_OF_A_PAIR if self.across else _STATE_OF_ONE)
        artifacts = self.artifacts if "artifacts" in self.model_fields_set else defaults.artifacts
        if not artifacts and not any(value for key, value in state if key != "turns"):
            raise ReevalError(
                Code.BAD_EVAL,
                f'the question "{self.question}" shows the model nothing. '
                "Turn a state key on, such as diff, or set artifacts.",
            )
        levels: list[ModelOptions] = [self, defaults, analysis]
        if isinstance(judge.model, str) and not is_decision_model(judge.model):
            levels.append(judge)
        model = _first(levels, "model")
        # An address that was given for one provider must not be sent another provider's key.
        levels = [
            level
            for level in levels
            if level.model is None or provider_of(level.model) == provider_of(model)
        ]
        way = {field: _first(levels, field) for field in ("base_url", "gateway")}
        found = self.model_copy(
            update={"model": model, "state": state, "artifacts": artifacts} | way
        )
        levels = [level for level in levels if level.credentials_suit(found)]
        headers = reduce(CustomHeaders.over, (level.headers for level in levels), CustomHeaders())
        return found.model_copy(update={"key": _first(levels, "key"), "headers": headers})

    def route(self, gateways: Sequence[ModelGateway]) -> Route | None:
        if self.model is None:
            raise ReevalError(
                Code.BAD_EVAL,
                f'the question "{self.question}" needs a language model to answer it. '
                "Set analysis.model or question.model, or give the question its own model.",
            )
        return super().route(gateways)

    def lacks_pairs(self, *, harnesses: int, environments: int) -> str | None:
        """Return why an eval with this many of each has no pairs to vote on, or None if it has."""
        for factor, count, fix in [
            ("harness", harnesses, "Run it on two harnesses"),
            ("environment", environments, "Add a compare"),
        ]:
            if factor in (self.across or ()) and count < 2:
                return (
                    f'the question "{self.question}" varies the {factor}, but its eval runs one '
                    f"{factor}, so there are no pairs. {fix}, or drop across."
                )
        return None

    @property
    def warning(self) -> str | None:
        if "harness" in (self.across or ()) and self.state.transcript:
            return (
                f'the question "{self.question}" shows state.transcript, whose tools give away '
                "each harness, so its pairs are not blind. Leave the transcript out."
            )
        return None


def _first(levels: Sequence[ModelOptions], field: str) -> Any:
    return next(filter(None, (getattr(level, field) for level in levels)), None)


def _as_entries(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise Invalid("must be a list", "Put brackets around a single question.")
    return [{"question": entry} if isinstance(entry, str) else entry for entry in value]


def _each_once(questions: tuple[Question, ...]) -> tuple[Question, ...]:
    asked: set[str] = set()
    for text in (entry.question.strip() for entry in questions):
        if text in asked:
            raise Invalid(f'asks "{text}" twice', "Keep one.", show_value=False)
        asked.add(text)
    return questions


Questions = Annotated[
    tuple[Question, ...], BeforeValidator(_as_entries), AfterValidator(_each_once)
]
