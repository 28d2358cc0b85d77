from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pytest_reeval.judge.retry import MAX_RETRIES, MAX_WAIT, asked_wait, backoff

from ..seeded import seeded

NOW = datetime(2026, 11, 6, 8, 49, 30, tzinfo=UTC)


def wait(value):
    return asked_wait({"retry-after": value}, NOW)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 7 ", 7),
        ("1.5", 1.5),
        ("86400", MAX_WAIT),
        ("Fri, 06 Nov 2026 08:49:37 GMT", 7),
        ("Friday, 06-Nov-26 08:49:37 GMT", 7),
        ("Fri Nov  6 08:49:37 2026", 7),
        ("-3", 0),
        ("nan", 0),
        ("soon", 0),
    ],
)
def test_each_form_of_retry_after(value, seconds):
    assert wait(value) == seconds


@seeded()
@given(st.integers(-200, 200), st.integers(-12, 12))
def test_a_date_in_any_zone_waits_until_then(seconds, zone):
    moment = (NOW + timedelta(seconds=seconds)).astimezone(timezone(timedelta(hours=zone)))
    assert wait(format_datetime(moment)) == min(max(seconds, 0), MAX_WAIT)


WORDS = "Fri, 06 Nov 2026 99 0 08:49:37 8.49 25:61 GMT +0100 -9999 , - : 99999999999999999999"


@seeded()
@given(st.text() | st.lists(st.sampled_from(WORDS.split())).map(" ".join))
@example("9" * 400)
@example("06 Nov 99999999999999999999 08:49:37 GMT")
@example("31 Dec 9999 23:59:59 -2300")
def test_any_header_gives_a_wait_within_the_cap(value):
    assert 0 <= wait(value) <= MAX_WAIT


def test_backoff_grows_and_stays_short():
    waits = [backoff(retries) for retries in range(MAX_RETRIES)]
    assert 0 < waits[0] < waits[1] < waits[2]
    assert sum(waits) < 4
