"""The host against a supervisor that lies, played by the test over a pair of sockets."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox import sandbox as sandbox_module
from pytest_reeval.sandbox.bootstrap import supervisor_source
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.supervisor.constants import DONE
from pytest_reeval.sandbox.supervisor.multiplexer import (
    CLOSE,
    CREDIT,
    DATA,
    HEADER,
    OPEN,
    WINDOW_BYTES,
)


def frame(kind, id, payload=b""):
    return HEADER.pack(kind, id, len(payload)) + payload


def job_prints(output):
    """The whole of a reply to the first job, whose streams are 1 and 3."""
    return frame(DATA, 1, output) + frame(CLOSE, 1, b"0") + frame(CLOSE, 3, b"0")


HELLO = frame(OPEN, 2, b"/workspace\0/home\0") + frame(CLOSE, 2)


@pytest.fixture
async def peer(start):
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=theirs)
    host_reader, host_writer = await asyncio.open_connection(sock=ours)

    async def stop():
        host_writer.transport.abort()

    class Scripted(FakeSandbox):
        async def launch(self, image, *, network):
            return SimpleNamespace(reader=host_reader, writer=host_writer, stop=stop)

    async def boot(hello=HELLO):
        writer.write(hello)
        sandbox = await start(Scripted(), "no-bytecode")
        await reader.readexactly(len(supervisor_source()))
        return sandbox

    async def reply(call, data):
        calling = asyncio.ensure_future(call)
        await reader.read(1 << 16)
        writer.write(data)
        return await calling

    yield SimpleNamespace(boot=boot, reply=reply, reader=reader, writer=writer, host=host_writer)
    writer.transport.abort()


@pytest.mark.parametrize(
    "hello",
    [b"Welcome to this image!\n", frame(OPEN, 2, b"relative\0/home\0"), frame(OPEN, 2, b"\xff")],
)
async def test_a_bad_hello_fails_the_start(peer, hello):
    with pytest.raises(ReevalError, match="broke its protocol"):
        await peer.boot(hello)
    assert peer.host.is_closing()


async def test_silence_fails_the_start(peer, monkeypatch):
    monkeypatch.setattr(sandbox_module, "START_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ReevalError, match="did not start within 50ms"):
        await peer.boot(b"")


def run(sandbox):
    return sandbox.exec("true")


def diff(sandbox):
    return sandbox.diff([("a", "b")])


LIES = {
    "huge frame": (run, HEADER.pack(DATA, 1, 1 << 31)),
    "flood": (run, frame(DATA, 1, bytes(WINDOW_BYTES + 1))),
    "exit code": (run, frame(CLOSE, 1) + frame(CLOSE, 3, b"zero")),
    "endless number": (lambda s: s.has_orphans(), frame(CLOSE, 1, b"9" * 5000)),
    "mark": (lambda s: s.mark(), frame(CLOSE, 1, DONE + b"--output=/x")),
    "listed path": (lambda s: s.list_files(), job_prints(b"/etc/passwd\0")),
    "changed path": (diff, frame(CLOSE, 1, DONE + b":000000 100644 0 1 A\0a/../../x\0\0w")),
    "diff": (diff, frame(CLOSE, 1, DONE)),
}


@pytest.mark.parametrize(("call", "lie"), LIES.values(), ids=LIES)
async def test_a_lie_fails_the_sandbox_for_good(peer, call, lie):
    sandbox = await peer.boot()
    with pytest.raises(ReevalError, match="broke its protocol") as raised:
        await peer.reply(call(sandbox), lie)
    assert raised.value.code is Code.SANDBOX_FAILED
    with pytest.raises(ReevalError, match="broke its protocol"):
        await sandbox.exec("true")


async def test_an_honest_reply_is_taken(peer):
    sandbox = await peer.boot()
    assert await peer.reply(sandbox.list_files(), job_prints(b"a/b\0")) == ["a/b"]


async def test_an_end_in_the_middle_of_a_command_is_no_result(peer):
    process = await (await peer.boot()).spawn("true")
    peer.writer.write(frame(DATA, 1, b"so far") + frame(CLOSE, 3, b"0")[:-1])
    peer.writer.write_eof()
    assert await process.stdout.read() == b"so far"
    with pytest.raises(ReevalError, match="the sandbox died"):
        await process.wait()


async def test_a_stream_that_nobody_asked_for_is_closed(peer):
    await peer.boot()
    peer.writer.write(frame(OPEN, 4, b"8080"))
    assert await peer.reader.readexactly(HEADER.size) == frame(CLOSE, 4)


async def test_connections_past_the_limit_are_closed(peer, monkeypatch):
    monkeypatch.setattr("pytest_reeval.sandbox.transport.tunnel.MAX_CONNECTIONS", 2)
    sandbox = await peer.boot()
    await peer.reply(sandbox.listen(lambda *_: asyncio.Future()), frame(CLOSE, 1, b"80"))
    peer.writer.write(b"".join(frame(OPEN, id, b"80") for id in (4, 6, 8, 10, 12)))
    assert await peer.reader.readexactly(HEADER.size) == frame(CLOSE, 12)


async def test_credit_without_reading_cannot_fill_the_hosts_memory(peer):
    process = await (await peer.boot()).spawn("cat")
    writing = asyncio.create_task(process.write(bytes(100 * WINDOW_BYTES)))
    for _ in range(50):
        await asyncio.sleep(0.002)
        peer.writer.write(frame(CREDIT, 1, WINDOW_BYTES.to_bytes(4)))
    assert peer.host.transport.get_write_buffer_size() < 20 * WINDOW_BYTES
    writing.cancel()
