"""How much more an attempt is likely to spend, going by those of the run that have finished."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from statistics import fmean

REMEMBERED = 50

UNKNOWN_GROWTH = 4
"""Until one has finished, an attempt is taken to need this many times what it has spent. A low
guess would let many attempts run until the money is gone, with none of them finished."""

Kinds = Sequence[Hashable]
"""What an attempt is like, from the closest likeness on: its cell, its eval's, then its harness."""


class Forecast:
    def __init__(self) -> None:
        self._costs: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED))

    def learn(self, kinds: Kinds, cost: float) -> None:
        for kind in kinds:
            self._costs[kind].append(cost)

    def likely(self, kinds: Kinds, spent: float) -> float:
        """By the attempts that came to more than it has spent so far."""
        known = self._known(kinds)
        if dearer := [cost for cost in known if cost >= spent]:
            return fmean(dearer) - spent
        return spent * (1 if known else UNKNOWN_GROWTH)

    def least(self, kinds: Kinds, spent: float) -> float:
        """What it needs to come to the cheapest attempt of its own eval."""
        return min(self._known(kinds[:-1]), default=0) - spent

    def knows_the_eval(self, kinds: Kinds) -> bool:
        """Other evals of a harness are reason enough to wait, but not to give up."""
        return bool(self._known(kinds[:-1]))

    def _known(self, kinds: Kinds) -> Sequence[float]:
        return next(filter(None, map(self._costs.get, kinds)), ())
