"""Each end of the channel, on damaged copies of what the other end really sent."""

import asyncio
import dataclasses
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.bootstrap import supervisor_source
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.sandbox import Sandbox

from ..damage import damaged_bytes, in_pieces, rounds


async def use(sandbox, results):
    before = await sandbox.mark()
    done = await sandbox.exec("echo out | tee a; echo err >&2; exit 31")
    results.append(dataclasses.replace(done, duration=0))
    results.append(await sandbox.diff([(before, await sandbox.mark())]))
    results.append(await sandbox.read("a"))
    results.append(await sandbox.list_files())
    results.append(await sandbox.has_orphans())
    await sandbox.check_health()


async def converse(launch, results):
    class Recorded(FakeSandbox):
        async def launch_with(self, spec):
            return await launch(spec)

    sandbox = await Sandbox.start(Recorded(), "image")
    try:
        await use(sandbox, results)
    finally:
        await sandbox.close()


@pytest.fixture
def record(host):
    """`await record(backend)` gives what the host sent, what it heard, and what it made of it."""

    async def record(backend):
        sent, heard, results = bytearray(), [], []

        async def launch(spec):
            instance = await backend.launch(await backend.prepare([], host), network=False)
            read, write = instance.reader.read, instance.writer.write

            async def tapped(size):
                data = await read(size)
                heard.append(data)
                return data

            instance.reader.read = tapped
            instance.writer.write = lambda data: (sent.extend(data), write(data))
            return instance

        await converse(launch, results)
        return bytes(sent), heard, results

    return record


def playing(pieces):
    """A supervisor that says these pieces, whatever it is asked, and ends."""

    async def launch(spec):
        async def read(size):
            # A reply must not overtake the request that the last one led to.
            for _ in range(20):
                await asyncio.sleep(0)
            return next(left, b"")

        async def stop():
            writer.transport.abort()
            far.close()

        left, (near, far) = filter(None, pieces), socket.socketpair()
        _, writer = await asyncio.open_connection(sock=near)
        return SimpleNamespace(reader=SimpleNamespace(read=read), writer=writer, stop=stop)

    return launch


async def outcome(pieces):
    results = []
    try:
        await asyncio.wait_for(converse(playing(pieces), results), 60)
    except ReevalError as error:
        return results, error.code
    return results, None


async def test_the_host_gives_a_result_or_an_infra_error(record):
    _, heard, truth = await record(FakeSandbox())
    for chance in rounds(60):
        cut = [piece for data in heard for piece in in_pieces(data, chance) if piece]
        assert await outcome(cut) == (truth, None)

        results, code = await outcome(cut[: chance.randrange(len(cut))])
        assert (results, code) == (truth[: len(results)], Code.SANDBOX_FAILED)

        at = chance.randrange(len(heard))
        _, code = await outcome([*heard[:at], damaged_bytes(heard[at], chance), *heard[at + 1 :]])
        assert code in (None, Code.SANDBOX_FAILED, Code.OUT_OF_MEMORY)


async def test_the_supervisor_ends_with_its_input(record, plain, host):
    """In a container, as a damaged request may name any path or command."""
    requests = (await record(plain))[0].removeprefix(supervisor_source())
    small = Docker(image=plain.image, memory="128m")
    image = await small.prepare([], host)
    for chance in rounds(8):
        instance = await small.launch(image, network=False)
        try:
            instance.writer.write(supervisor_source())
            assert await instance.reader.read(1)
            with suppress(ConnectionError):
                for piece in in_pieces(damaged_bytes(requests, chance), chance):
                    instance.writer.write(piece)
                    await asyncio.sleep(0.01)
                instance.writer.write_eof()
                await asyncio.wait_for(instance.reader.read(), 60)
        finally:
            await instance.stop()
