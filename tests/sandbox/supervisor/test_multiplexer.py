import asyncio
import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.sandbox.supervisor import multiplexer
from pytest_reeval.sandbox.supervisor.multiplexer import (
    HEADER,
    WINDOW_BYTES,
    Multiplexer,
    ProtocolError,
)
from pytest_reeval.sandbox.transport.channel import _EventNotifier

from ...seeded import seeded


def frame(kind, id, payload=b""):
    return HEADER.pack(kind, id, len(payload)) + payload


def side(first_id):
    """A multiplexer, the bytes that it has sent, and the streams that the other side has opened."""
    sent, opened = bytearray(), []
    return (
        Multiplexer(first_id, sent.extend, lambda *stream: opened.append(stream), _EventNotifier),
        sent,
        opened,
    )


@seeded(150)
@given(st.lists(st.binary(max_size=300), max_size=10), st.integers(1, 40))
def test_frames_survive_being_cut_anywhere(payloads, size):
    (here, sent, _), (there, _, opened) = side(1), side(2)
    for payload in payloads:
        here.open(payload).close(payload[::-1])
    for start in range(0, len(sent), size):
        there.receive(sent[start : start + size])
    assert [(payload, s.close_payload) for s, payload in opened] == [(g, g[::-1]) for g in payloads]
    assert not here.streams
    assert not there.streams


frames = st.builds(frame, st.integers(0, 5), st.integers(0, 4), st.binary(max_size=6))


@seeded(150)
@given(st.lists(frames | st.binary(max_size=12), max_size=12))
def test_any_input_is_taken_or_refused_as_a_protocol_error(pieces):
    link, _, opened = side(1)
    link.open()
    with suppress(ProtocolError):
        for piece in pieces:
            link.receive(piece)
    assert all(stream.id % 2 == 0 for stream, _ in opened)


@pytest.mark.parametrize(
    "data",
    [
        HEADER.pack(multiplexer.DATA, 1, multiplexer.MAX_PAYLOAD_BYTES + 1),
        frame(9, 1),
        frame(multiplexer.OPEN, 3),
        frame(multiplexer.OPEN, 2) * 2,
        frame(multiplexer.DATA, 1, bytes(WINDOW_BYTES)) + frame(multiplexer.DATA, 1, b"x"),
        frame(multiplexer.CREDIT, 1, b"\1"),
    ],
    ids=["huge", "unknown", "our number", "number in use", "past the window", "unearned credit"],
)
def test_a_broken_rule_is_refused(data):
    link, _, _ = side(1)
    link.open()
    with pytest.raises(ProtocolError):
        link.receive(data)


@pytest.mark.parametrize("seed", range(3))
async def test_streams_arrive_whole_while_one_is_stalled(seed):
    rng = random.Random(seed)
    (here, out, _), (there, back, opened) = side(1), side(2)
    messages = [rng.randbytes(rng.randrange(4 * WINDOW_BYTES)) for _ in range(4)]

    async def send(stream, data):
        await stream.write(data)
        stream.end()

    async def receive(stream):
        return b"".join([data async for data in aiter_of(stream)])

    async def aiter_of(stream):
        while data := await stream.read():
            yield data

    stalled = asyncio.create_task(send(here.open(), bytes(WINDOW_BYTES + 1)))
    sending = asyncio.gather(*(send(here.open(), message) for message in messages))
    there.receive(bytes(out))
    out.clear()
    receiving = asyncio.gather(*(receive(stream) for stream, _ in opened[1:]))
    while not receiving.done():
        for queue, link in ((out, there), (back, here)):
            size = rng.randrange(WINDOW_BYTES // 3)
            link.receive(bytes(queue[:size]))
            del queue[:size]
        await asyncio.sleep(0)
    await sending
    assert receiving.result() == messages
    assert not stalled.done()
    opened[0][0].close()
    here.receive(bytes(back))
    await stalled
