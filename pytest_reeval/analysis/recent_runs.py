"""The runs just before a run. They are read without the index, which may take long to build."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_reeval.history.stored import Unreadable, load, records
from pytest_reeval.results.record import Eval, Run
from pytest_reeval.results.store import Store
from pytest_reeval.results.versions import agree

MOST_RUNS = 20
MOST_BYTES = 4 * 2**20
"""Of all the records together, so that no history slows the end of a run."""


class RecentRuns:
    def __init__(self, runs: Sequence[Run] = ()) -> None:
        """Newest first."""
        self._cases: dict[str, list[tuple[Run, Eval]]] = {}
        for run in runs:
            for case in run.evals:
                self._cases.setdefault(case.id, []).append((run, case))

    @classmethod
    def before(cls, run: Run, store: Store, history: Path) -> RecentRuns:
        earlier = [paths[0] for id, paths in records(store, history).items() if id < run.run_id]
        runs, room = [], MOST_BYTES
        for path in earlier[:MOST_RUNS]:
            with suppress(OSError, Unreadable):
                if (size := path.stat().st_size) <= room:
                    room -= size
                    runs.append(load(path, is_live=False).run)
        return cls([each for each in runs if each.ended_at])

    def of(self, case: Eval) -> list[tuple[Run, Eval]]:
        """The same eval in each run that has it."""
        return self._cases.get(case.id, [])

    def unchanged(self, case: Eval) -> Iterator[tuple[Run, Eval]]:
        """The same, where its code was as it is now."""
        return ((run, old) for run, old in self.of(case) if _share_code(old, case))


def _share_code(old: Eval, new: Eval) -> bool:
    before, after = ({c.fingerprint.get("eval", "") for c in case.cells} for case in (old, new))
    return any(agree(one, other) for one in before for other in after)
