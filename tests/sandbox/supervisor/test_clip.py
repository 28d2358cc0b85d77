from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.sandbox.supervisor.clip import GAP, ClippedOutput

from ...seeded import seeded


@seeded()
@given(st.lists(st.binary(max_size=30), max_size=8))
def test_keeps_both_ends_however_often_it_is_clipped(pieces):
    whole = b"".join(pieces)
    expected = whole if len(whole) <= 20 else whole[:10] + GAP + whole[-10:]
    first, second = ClippedOutput(20), ClippedOutput(20)
    for piece in pieces:
        first.add(piece)
    second.add(bytes(first))
    assert bytes(first) == bytes(second) == expected
    assert first.truncated == second.truncated == (len(whole) > 20)
