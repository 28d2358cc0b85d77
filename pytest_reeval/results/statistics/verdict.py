"""What a comparison concludes, and how often it may be wrong."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

ALPHA = 0.05
"""The most often that identical arms get a verdict, and that an interval misses."""

Verdict = Literal["helped", "made it worse", "can't tell yet"]


@dataclass(frozen=True)
class Comparison:
    difference: float
    """The variant's pass rate minus the control's."""

    lo: float
    hi: float
    method: str
    """How the 95% interval was made."""

    p: float
    """Corrected for several variants and for early stopping: a verdict needs `p <= ALPHA`."""

    verdict: Verdict


def decide(difference: float, p: float) -> Verdict:
    if p > ALPHA:
        return "can't tell yet"
    return "helped" if difference > 0 else "made it worse"
