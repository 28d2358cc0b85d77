"""Rates, lifts and verdicts, as fractions. docs/statistics.md explains the methods."""

from pytest_reeval.results.statistics.early_stop import compare_stopped, e_value, sequential
from pytest_reeval.results.statistics.effort import Shift, compare_effort
from pytest_reeval.results.statistics.lift import compare
from pytest_reeval.results.statistics.planning import runs_to_decide, runs_to_reach, runs_to_settle
from pytest_reeval.results.statistics.rates import Pair, Tally, pass_all_k, pass_at_k, wilson
from pytest_reeval.results.statistics.verdict import Comparison, Verdict

__all__ = [
    "Comparison",
    "Pair",
    "Shift",
    "Tally",
    "Verdict",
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
]
