import asyncio
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pytest_reeval.models import backoff as module
from pytest_reeval.models.backoff import Backoff, asked_wait

from ..seeded import seeded

NOW = datetime(2026, 11, 6, 8, 49, 30, tzinfo=UTC)


def wait(value):
    return asked_wait({"retry-after": value}, "", NOW)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 7 ", 7),
        ("1.5", 1.5),
        ("86400", 86400),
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
    assert wait(format_datetime(moment)) == max(seconds, 0)


WORDS = "Fri, 06 Nov 2026 99 0 08:49:37 8.49 25:61 GMT +0100 -9999 , - : 99999999999999999999"


@seeded()
@given(st.text() | st.lists(st.sampled_from(WORDS.split())).map(" ".join))
@example("9" * 400)
@example("06 Nov 99999999999999999999 08:49:37 GMT")
@example("31 Dec 9999 23:59:59 -2300")
def test_any_header_gives_a_wait(value):
    assert 0 <= wait(value) < 1e12


@pytest.mark.parametrize(
    ("headers", "error", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "1"}, "", 0.25),
        ({}, '{"details": [{"retryDelay": "37s"}], "message": "Please retry in 36.4s."}', 37),
        ({}, "Please try again in 120ms.", 0.12),
        ({}, "Please try again in 1m2.5s.", 62.5),
    ],
)
def test_a_wait_may_be_asked_for_in_other_ways(headers, error, seconds):
    assert asked_wait(headers, error, NOW) == seconds


async def test_one_refusal_holds_back_every_request_to_that_provider(said):
    backoff, now = Backoff(said.append), asyncio.get_running_loop().time
    started = now()
    assert backoff.note_refusal("a", 0.05, "HTTP 429")
    assert backoff.note_refusal("a", 0.01, "HTTP 429")
    assert backoff.note_refusal("c", 600, "HTTP 429")

    await backoff.wait("b")
    await backoff.wait("a")

    assert now() - started >= 0.05
    assert [line.partition(" is busy (HTTP 429)")[0] for line in said] == ["reeval: a", "reeval: c"]


async def test_it_gives_up_only_on_a_provider_that_answers_nobody(monkeypatch):
    monkeypatch.setattr(module, "GIVE_UP_SECONDS", 0.01)
    backoff = Backoff(print)
    for name in "ab":
        backoff.note_refusal(name, 0, "HTTP 529")
    await asyncio.sleep(0.02)
    backoff.note_answer("a")

    assert [backoff.note_refusal(name, 0, "HTTP 529") for name in "ab"] == [True, False]


async def test_a_refusal_long_after_the_last_begins_anew(monkeypatch):
    monkeypatch.setattr(module, "GIVE_UP_SECONDS", 0.01)
    monkeypatch.setattr(module, "MAX_WAIT_SECONDS", 0.001)
    backoff = Backoff(print)
    backoff.note_refusal("a", 0.001, "HTTP 429")
    await asyncio.sleep(0.02)

    assert backoff.note_refusal("a", 0.001, "HTTP 429")
