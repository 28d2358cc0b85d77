import math
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.spec.declared import Invalid, Origin, validating
from pytest_reeval.spec.values import MAX_HOURS, seconds, show_seconds

from ..seeded import seeded

UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours"}


@seeded()
@given(
    st.decimals("0.01", "1000", places=2), st.sampled_from(list(UNITS)), st.sampled_from(["", " "])
)
def test_a_duration_means_what_a_timedelta_does(amount, unit, gap):
    same = timedelta(**{UNITS[unit]: float(amount)})
    assert seconds(f"{amount}{gap}{unit}") == pytest.approx(seconds(same))


@seeded()
@given(st.text("0123456789.-+e smhM٣") | st.floats() | st.integers() | st.timedeltas() | st.none())
def test_anything_is_a_usable_duration_or_is_refused(value):
    try:
        length = seconds(value)
    except Invalid:
        return
    assert 0 < length <= MAX_HOURS * 3600


@seeded()
@given(st.floats(0.01, MAX_HOURS * 3600))
def test_a_duration_is_shown_close_to_what_it_is(length):
    assert sum(map(seconds, show_seconds(length).split())) == pytest.approx(length, rel=0.06)


@pytest.mark.parametrize("value", [0, "0s", "-1s", "90", "10 minutes", True, math.nan, 10**400])
def test_what_is_no_duration(value):
    with pytest.raises(Invalid):
        seconds(value)


def test_a_bare_number_is_seconds_in_python_and_ambiguous_in_a_file():
    assert seconds(90) == 90
    with validating(Origin("f", Path(), is_config_file=True)), pytest.raises(Invalid, match="unit"):
        seconds(90)
