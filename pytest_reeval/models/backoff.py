"""Waiting for a busy provider. A run has one back-off for each, whoever is asking."""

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
"""Limits are by the minute, so a provider that has refused everything for this long will go on."""

SHORTEST_WAIT, LONGEST_WAIT = 0.1, 15.0
"""For a provider that does not say how long."""

SPACING = 0.02
"""Seconds between requests that have waited, so that one refusal holds back most of the rest."""

QUIET_SECONDS = 60
"""Between two lines on the terminal about one provider."""

_NUMBER = r"\d{1,9}(?:\.\d+)?"
_IN_THE_ERROR = re.compile(
    r'(?:"retryDelay":\s*"|(?:try again|retry) in )'
    rf"(?:(\d{{1,3}})h)?(?:(\d{{1,4}})m)?({_NUMBER})(ms|s)"
)


@dataclass
class _Provider:
    free_at: float = 0
    refusing_since: float | None = None
    told_at: float = -math.inf
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    """First come, first served, so that no request is passed over for ever."""


class Backoff:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._providers: dict[str, _Provider] = defaultdict(_Provider)

    async def wait(self, name: str) -> None:
        provider, now = self._providers[name], asyncio.get_running_loop().time
        async with provider.queue:
            had_to_wait = provider.free_at > now()
            while (left := provider.free_at - now()) > 0:
                await asyncio.sleep(left)
            if had_to_wait:
                provider.free_at = now() + SPACING

    def note_answer(self, name: str) -> None:
        self._providers[name].refusing_since = None

    def note_refusal(self, name: str, asked: float, why: str) -> bool:
        """Whether to try again. `asked` is the provider's own wait, or 0."""
        provider, now = self._providers[name], asyncio.get_running_loop().time()
        # A reply that is still being written has not been noted, but nor has a refusal since.
        if provider.refusing_since is None or now - provider.free_at > 2 * LONGEST_WAIT:
            provider.refusing_since = now
        refusing = now - provider.refusing_since
        if refusing >= GIVE_UP_SECONDS:
            return False
        # By time and not by count, since many requests are refused at once.
        wait = asked or min(max(refusing / 5, SHORTEST_WAIT), LONGEST_WAIT)
        provider.free_at = max(provider.free_at, now + wait)
        if now - provider.told_at >= QUIET_SECONDS:
            provider.told_at = now
            self._say(
                f"reeval: {name} is busy ({why}). Requests to it wait {show_seconds(wait)} and try "
                "again, which counts against no eval's timeout."
            )
        return True


def asked_wait(headers: Mapping[str, str], error: str, now: datetime) -> float:
    """The seconds that a refusal asks for, in a header or in its error. 0 if it does not say."""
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
