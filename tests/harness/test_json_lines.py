import asyncio
import random

import pytest

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.harness import json_lines
from pytest_reeval.harness.json_lines import LineReader, parse_object


@pytest.mark.parametrize("seed", range(10))
async def test_lines_come_whole_however_they_are_cut_and_reads_are_cancelled(seed):
    chance = random.Random(seed)
    sent = ["".join(chance.choices("aé\u2028😀", k=chance.randrange(1, 60))) for _ in range(20)]
    data = chance.choice(["\n", "\r\n"]).join(sent).encode()
    stream = asyncio.StreamReader(limit=16)
    lines, received = LineReader(stream), []

    async def read():
        async for line in lines:
            received.append(line)

    while data:
        cut = chance.randrange(1, 50)
        stream.feed_data(data[:cut])
        data = data[cut:]
        reading = asyncio.create_task(read())
        await asyncio.sleep(0)
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
    stream.feed_eof()
    await read()

    assert received == sent


async def test_a_line_past_the_limit_is_refused_before_it_ends(monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_LINE_BYTES", 1 << 20)
    stream = asyncio.StreamReader()
    stream.feed_data(b"x" * (2 << 20))

    with pytest.raises(ReevalError, match="more than 1 MB"):
        await anext(LineReader(stream))


@pytest.mark.parametrize(
    "line", ["", "warning", "[1]", '{"a":', pytest.param("[" * 10**5, id="deep")]
)
def test_only_objects_are_events(line):
    assert parse_object(line) is None
