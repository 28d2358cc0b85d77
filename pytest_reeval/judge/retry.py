"""Whether a failed request is worth sending again, and when."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

MAX_RETRIES = 3
FIRST_BACKOFF = 0.5
"""Seconds, doubled each time: a provider that is down costs under four seconds in all."""

MAX_WAIT = 60.0
"""The longest that a `Retry-After` is obeyed for."""


def is_transient(status: int | None) -> bool:
    """No status means no reply, and a good one means a reply that broke off or was unusable."""
    return status is None or status < 300 or status in (408, 409, 429) or status >= 500


def backoff(retries: int) -> float:
    # Attempts that were refused together should not come back together.
    return FIRST_BACKOFF * 2.0**retries * random.SystemRandom().uniform(0.75, 1)


def asked_wait(headers: Mapping[str, str], now: datetime) -> float:
    """The seconds that `Retry-After` asks for, as a number or a date. Zero if it is unreadable."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return min(float(value), MAX_WAIT)
    try:
        moment = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return 0
    ahead = moment.replace(tzinfo=moment.tzinfo or UTC) - now
    return min(max(ahead.total_seconds(), 0), MAX_WAIT)
