"""The config's options for recording runs in the committed history."""

from __future__ import annotations

from typing import Annotated, Literal

from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.values import Text

Artifacts = Literal["all", "failures", "none"]
RecordMode = Annotated[Literal["ci", "always", "manual"], must('be "ci", "always" or "manual"')]


class HistoryOptions(Declared):
    dir: Text = "evals/.history"
    """The folder of the committed history, relative to the project's root."""

    artifacts: Annotated[Artifacts, must('be "all", "failures" or "none"')] = "all"
    """Which attempts have their files recorded."""
