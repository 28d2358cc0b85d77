"""Rates, lifts and verdicts, as fractions. docs/statistics.md explains the methods."""

from pytest_reeval.results.statistics.early_stop import (
    chance_of_false_stop,
    compare_stopped,
    e_value,
    sequential,
)
from pytest_reeval.results.statistics.effort import Shift, compare_effort
from pytest_reeval.results.statistics.lift import compare
from pytest_reeval.results.statistics.planning import runs_to_decide, runs_to_reach, runs_to_settle
from pytest_reeval.results.statistics.rates import Pair, Tally, pass_all_k, pass_at_k, wilson
from pytest_reeval.results.statistics.suite import worse_among
from pytest_reeval.results.statistics.verdict import ALPHA, Comparison, Verdict

__all__ = [
    "ALPHA",
    "Comparison",
    "Pair",
    "Shift",
    "Tally",
    "Verdict",
    "chance_of_false_stop",
    "compare",
    "compare_effort",
    "compare_stopped",
    "e_value",
    "pass_all_k",
    "pass_at_k",
    "runs_to_decide",
    "runs_to_reach",
    "runs_to_settle",
    "sequential",
    "wilson",
    "worse_among",
]
