from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.models.sse import EventParser

from ..seeded import seeded

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n")).map(str.encode)


@seeded()
@given(
    events=st.lists(st.lists(lines, min_size=1, max_size=3), max_size=5),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    size=st.integers(1, 40),
)
def test_events_come_out_as_they_went_in(events, newline, size):
    stream = b"".join(
        newline.join([b": ping", b"event: x", *(b"data: " + line for line in event), b"", b""])
        for event in events
    )
    parser = EventParser()
    chunks = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert [data for chunk in chunks for data in parser.feed(chunk)] == [*map(b"\n".join, events)]
    assert parser.pending == 0


def test_a_byte_order_mark_and_a_missing_space_are_allowed():
    assert list(EventParser().feed(b"\xef\xbb\xbfdata:1\n\n\n\ndata: 2")) == [b"1"]
