"""How much more an attempt is likely to spend, going by the run's finished attempts."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from statistics import fmean

REMEMBERED_ATTEMPTS = 50

UNKNOWN_GROWTH = 4
"""Until an attempt has finished, each is expected to need this many times what it has spent.

A low guess would let many attempts run until the money is gone, with none of them finished.
"""

Kinds = Sequence[Hashable]
"""The groups that an attempt is in, narrowest first: its case's cell, its eval's, its harness."""


class Forecast:
    """Costs are given as shares of the budget."""

    def __init__(self) -> None:
        self._costs: dict[Hashable, deque[float]] = defaultdict(
            lambda: deque(maxlen=REMEMBERED_ATTEMPTS)
        )

    def learn(self, kinds: Kinds, cost: float) -> None:
        for kind in kinds:
            self._costs[kind].append(cost)

    def likely(self, kinds: Kinds, spent: float) -> float:
        """Return what is still to come, going by the attempts that cost more than `spent`."""
        known = self._known(kinds)
        if higher := [cost for cost in known if cost >= spent]:
            return fmean(higher) - spent
        return spent * (1 if known else UNKNOWN_GROWTH)

    def least(self, kinds: Kinds, spent: float) -> float:
        """Return what is still to come if the attempt is as cheap as the cheapest of its eval."""
        return min(self._known(kinds[:-1]), default=0) - spent

    def knows_the_eval(self, kinds: Kinds) -> bool:
        """Return whether an attempt of the same eval has finished.

        What other evals cost is reason enough to make an attempt wait, but not to give it up.
        """
        return bool(self._known(kinds[:-1]))

    def _known(self, kinds: Kinds) -> Sequence[float]:
        return next(filter(None, map(self._costs.get, kinds)), ())
