"""Wait for a busy provider. All the requests of a run share one back-off for each provider."""

from __future__ import annotations

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from pytest_reeval.spec.values import show_seconds

GIVE_UP_SECONDS: float = 150
"""Rate limits are per minute, so a provider that refuses for this long is unlikely to stop."""

MIN_WAIT_SECONDS, MAX_WAIT_SECONDS = 0.1, 15.0
"""The bounds of the wait, for a provider that does not say how long to wait."""

SPACING_SECONDS = 0.02
"""The gap between requests that have waited, so that one refusal holds back most of the rest."""

QUIET_SECONDS = 60
"""The least time between two lines on the terminal about one provider."""

_NUMBER = r"\d{1,9}(?:\.\d+)?"
_IN_THE_ERROR = re.compile(
    r'(?:"retryDelay":\s*"|(?:try again|retry) in )'
    rf"(?:(\d{{1,3}})h)?(?:(\d{{1,4}})m)?({_NUMBER})(ms|s)"
)


@dataclass
class _BackoffState:
    free_at: float = 0
    refusing_since: float | None = None
    told_at: float = -math.inf
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Requests leave in the order in which they came, so that none waits for ever."""


class Backoff:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._providers: dict[str, _BackoffState] = defaultdict(_BackoffState)

    async def wait(self, name: str) -> None:
        """Wait until the provider may be sent another request."""
        provider, now = self._providers[name], asyncio.get_running_loop().time
        async with provider.queue:
            had_to_wait = provider.free_at > now()
            while (left := provider.free_at - now()) > 0:
                await asyncio.sleep(left)
            if had_to_wait:
                provider.free_at = now() + SPACING_SECONDS

    def note_answer(self, name: str) -> None:
        self._providers[name].refusing_since = None

    def note_refusal(self, name: str, asked: float, why: str) -> bool:
        """Hold back the provider's requests, and return whether to try again.

        `asked` is the number of seconds that the provider asked for, or 0.
        """
        provider, now = self._providers[name], asyncio.get_running_loop().time()
        # After a long time with no refusal, start afresh. The provider may be answering, since a
        # reply is noted only when it ends.
        if provider.refusing_since is None or now - provider.free_at > 2 * MAX_WAIT_SECONDS:
            provider.refusing_since = now
        refusing = now - provider.refusing_since
        if refusing >= GIVE_UP_SECONDS:
            return False
        # The wait grows with time and not with the count, as many requests are refused at once.
        wait = asked or min(max(refusing / 5, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)
        provider.free_at = max(provider.free_at, now + wait)
        if now - provider.told_at >= QUIET_SECONDS:
            provider.told_at = now
            self._say(
                f"reeval: {name} is busy ({why}). Requests to it wait {show_seconds(wait)} and try "
                "again, which counts against no eval's timeout."
            )
        return True


def asked_wait(headers: Mapping[str, str], error: str, now: datetime) -> float:
    """Return the seconds that a refusal asks us to wait, in a header or in its error, or else 0."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(_NUMBER, value := headers.get(name, "").strip()):
            return float(value) * unit
    try:
        moment = parsedate_to_datetime(value)
        return max((moment.replace(tzinfo=moment.tzinfo or UTC) - now).total_seconds(), 0)
    except (ValueError, OverflowError):
        pass
    waits = (
        3600 * int(hours or 0)
        + 60 * int(minutes or 0)
        + float(rest) / (1000 if unit == "ms" else 1)
        for hours, minutes, rest, unit in _IN_THE_ERROR.findall(error)
    )
    return max(waits, default=0)
