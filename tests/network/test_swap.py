from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.network.swap import Swapper, masks

from ..seeded import seeded


def words(**sizes):
    return st.text("ab.", **sizes).map(str.encode)


def one_byte_at_a_time(data, swaps):
    swapped = b""
    while data:
        old = max((old for old in swaps if data.startswith(old)), key=len, default=data[:1])
        swapped += swaps.get(old, old)
        data = data[len(old) :]
    return swapped


@seeded(500)
@given(st.dictionaries(words(min_size=1, max_size=5), words(), max_size=4), st.lists(words()))
def test_where_the_chunks_are_cut_makes_no_difference(swaps, chunks):
    swapper = Swapper(swaps)
    expected = one_byte_at_a_time(b"".join(chunks), swaps)
    assert b"".join(map(swapper.feed, chunks)) + swapper.flush() == expected
    assert swapper.whole(b"".join(chunks)) == expected


def test_only_what_may_start_a_match_is_held_back():
    swapper = Swapper({b"secret": b"X"})
    assert swapper.feed(b"data: sets\n\n") == b"data: sets\n\n"
    assert swapper.feed(b"a sec") == b"a "
    assert swapper.feed(b"ond secret") == b"second X"


def test_a_value_is_masked_as_servers_escape_it():
    swapper = Swapper(masks('p/w "é"+', "X"))
    echoes = (
        r'p/w "é"+|p/w \"\u00e9\"+|p\/w \"\u00e9\"+|p%2Fw%20%22%C3%A9%22%2B|p%2Fw+%22%C3%A9%22%2B'
    )
    assert swapper.whole(echoes.encode()) == b"X|X|X|X|X"
