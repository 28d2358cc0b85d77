"""Looking into a file in the sandbox gives what reading it on the host would."""

import random
import re

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import Docker

CHUNK_BYTES = 1 << 18
PATTERNS = ["é\r\n語", "é\n語", "\ufffd", "\ufeff", "b\r", re.compile(r"(?is)\A.?X.*É\s+\w")]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("before_the_edge", range(8))
async def test_a_match_is_found_across_the_edge_of_a_chunk(sandbox, plain, before_the_edge):
    end = random.Random(before_the_edge).choice([b"", b"\xff", b"b\r", b"\xe8"])
    data = b"\xef\xbb\xbf".ljust(CHUNK_BYTES - before_the_edge, b"x") + "é\r\n語".encode() + end
    text = data.decode("utf-8-sig" if plain else "utf-8", errors="replace")
    text = text.replace("\r\n", "\n") if plain else text
    await sandbox.write({"f": data})

    for pattern in PATTERNS:
        expected = pattern in text if isinstance(pattern, str) else bool(pattern.search(text))
        assert await sandbox.search("f", pattern, plain=plain) == expected


async def test_the_ends_of_a_file(sandbox):
    await sandbox.write({"f": b"0123456789", "empty": b""})
    assert await sandbox.read_ends("f", 10) == (b"0123456789", 0)
    assert await sandbox.read_ends("f", 5) == (b"01789", 5)
    assert await sandbox.read_ends("empty", 5) == (b"", 0)
    assert await sandbox.read_ends("missing", 5) is None


async def test_a_search_that_cannot_fit_in_memory_kills_nothing(start, docker_engine, sh):
    small = await start(Docker(image="reeval-test-plain", memory="128m"))
    await sh(small, "truncate -s 200M f; echo end >> f")

    assert await small.search("f", "end")
    with pytest.raises(ReevalError, match="does not fit in the sandbox's memory") as caught:
        await small.search("f", re.compile("end"))
    assert caught.value.code is Code.LIMIT_EXCEEDED
    await small.check_health()
