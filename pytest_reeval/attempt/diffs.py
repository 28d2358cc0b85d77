"""The diffs of an attempt's turns.

Only each turn's own changes are held. What several turns come to is worked out when it is asked
for, since a copy of it for every turn would grow with the square of their number.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from pytest_reeval.attempt.cut_text import CutText
from pytest_reeval.attempt.io_loop import GRACE
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.diff import Diff, FileChange, Span, combined

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

__tracebackhide__ = True


class TurnDiff:
    """What the agent changed in some consecutive turns."""

    def __init__(self, diffs: Diffs, spans: range) -> None:
        self._diffs = diffs
        self._spans = spans

    @property
    def files(self) -> tuple[FileChange, ...]:
        return self._diffs.changes(self._spans, "files")

    @property
    def ignored(self) -> tuple[FileChange, ...]:
        """The changes to ignored files and in tools' folders, which the patch does not have."""
        return self._diffs.changes(self._spans, "ignored")

    @property
    def patch(self) -> str:
        return self._diffs.text(self._spans)

    @property
    def raw(self) -> bytes:
        """The patch as the record has it, for `git apply`."""
        return self._diffs.now(self._spans).raw

    @property
    def truncated(self) -> bool:
        """Whether `raw` leaves out files, for their size."""
        return self._diffs.now(self._spans).truncated

    def load(self) -> Awaitable[Diff]:
        return self._diffs.load(self._spans)

    def __repr__(self) -> str:
        return f"<diff of {len(self.files):,} files>"


class Diffs:
    def __init__(self, state: AttemptState) -> None:
        self.spans: list[Span] = []
        """One for each turn. What checks do between turns is in no diff."""

        self.changes: Callable[[range, str], tuple[FileChange, ...]] = lru_cache(4)(self._changes)
        self._state = state
        self._latest: dict[bool, tuple[range, Diff]] = {}
        self._is_closed = False

    def now(self, spans: range, *, whole: bool = False) -> Diff:
        """As `load`, for an eval's thread, which waits for it."""
        if diff := self._at_hand(spans, whole):
            return diff
        calls = self._state.calls
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is calls.io_loop.loop:
                message = "a diff's patch cannot be read in a judge's function. Use its argument."
                raise ReevalError(Code.MISUSE, message)
        return calls.io_loop.run(calls.call("patch", lambda: self.load(spans, whole=whole)))

    async def load(self, spans: range, *, whole: bool = False) -> Diff:
        if diff := self._at_hand(spans, whole):
            return diff
        marks = [(self.spans[n].before, self.spans[n].after) for n in spans]
        found = await self._state.sandboxes[0].sandbox.diff(marks, whole=whole)
        diff = Diff(found.files, found.raw, found.truncated, self.changes(spans, "ignored"))
        self._latest[whole] = spans, diff
        return diff

    def text(self, spans: range) -> str:
        diff = self.now(spans)
        # A large text file is among the binary ones.
        if diff.truncated or b"\nGIT binary patch\n" in diff.raw:
            diff = self.now(spans, whole=True)
        return CutText.of("", diff.patch, "", self._too_large) if diff.truncated else diff.patch

    async def close(self) -> None:
        """Take the attempt's diff out of the sandbox, before that is closed."""
        fault = self._state.calls.fault
        if not (fault and fault.code is Code.SANDBOX_FAILED):
            with suppress(ReevalError, TimeoutError):
                async with asyncio.timeout(GRACE):
                    await self.load(range(len(self.spans)))
        self._is_closed = True

    def _changes(self, spans: range, field: str) -> tuple[FileChange, ...]:
        return combined(change for n in spans for change in getattr(self.spans[n].diff, field))

    def _at_hand(self, spans: range, whole: bool) -> Diff | None:
        if (latest := self._latest.get(whole)) and latest[0] == spans:
            return latest[1]
        if len(spans) == 1 and not whole:
            return self.spans[spans[0]].diff
        if spans and not self._is_closed:
            return None
        if whole:
            return self._at_hand(spans, False)
        # Without a sandbox, the turns' patches in a row still make the same files.
        own = [self.spans[n].diff for n in spans]
        raw, truncated = b"".join(diff.raw for diff in own), any(diff.truncated for diff in own)
        return Diff(self.changes(spans, "files"), raw, truncated, self.changes(spans, "ignored"))

    def _too_large(self) -> ReevalError:
        message = "the agent's patch is too large to be read whole. Check its files instead."
        return self._state.calls.note(ReevalError(Code.LIMIT_EXCEEDED, message))
