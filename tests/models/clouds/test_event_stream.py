import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.models.clouds.event_stream import as_server_sent_events
from pytest_reeval.models.sse import EventParser
from pytest_reeval.network.peers import Failed

from ...seeded import seeded
from .stand_ins import chunk_message, event_message

EVENTS = st.lists(st.text().map(lambda text: {"type": "delta", "text": text}), min_size=1)


def decode(data, size=100):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    async def read():
        return b"".join([event async for event in as_server_sent_events(chunks())])

    return list(map(json.loads, EventParser().feed(asyncio.run(read()))))


@seeded(40)
@given(EVENTS, st.integers(1, 300))
def test_events_come_through_however_the_bytes_are_split(events, size):
    assert decode(b"".join(map(chunk_message, events)), size) == events


@seeded(40)
@given(EVENTS, st.data())
def test_a_changed_or_missing_byte_is_a_failure(events, data):
    stream = bytearray(b"".join(map(chunk_message, events)))
    with pytest.raises(Failed, match="cut short"):
        decode(stream[:-1])

    stream[data.draw(st.integers(0, len(stream) - 1))] ^= 1
    with pytest.raises(Failed, match="damaged"):
        decode(stream)


@seeded(40)
@given(st.one_of(st.binary(), st.text().map(lambda text: json.dumps({"bytes": text}).encode())))
def test_a_payload_that_is_no_event_gives_none(payload):
    with suppress(Failed):
        headers = {":message-type": "event", ":event-type": "chunk"}
        assert decode(event_message(headers, payload)) == []
