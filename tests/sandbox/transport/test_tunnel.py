import asyncio
import socket

import pytest

from pytest_reeval.common.errors import ReevalError

SERVER = """
import socket, sys
server = socket.create_server((sys.argv[1], 0), family=int(sys.argv[2]))
print(server.getsockname()[1], flush=True)
server.accept()[0].sendall(b"first word")
"""


@pytest.mark.parametrize(
    ("address", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)]
)
async def test_connects_to_either_loopback_until_the_server_is_gone(sandbox, address, family):
    server = await sandbox.spawn(["python3", "-c", SERVER, address, str(family.value)])
    if not (line := await server.stdout.readline()):
        pytest.skip(f"this machine cannot listen on {address}")
    reader, writer = await sandbox.connect(int(line))
    assert await reader.read() == b"first word"
    writer.close()
    await server.wait()
    with pytest.raises(ConnectionRefusedError):
        await sandbox.connect(int(line))


async def test_a_port_can_be_chosen_once(container):
    async def greet(reader, writer):
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nhello")

    assert await container.listen(greet, 43128) == 43128
    assert (await container.exec("curl -s localhost:43128")).stdout == b"hello"
    with pytest.raises(ReevalError, match="port 43128 is taken"):
        await container.listen(greet, 43128)


async def test_a_handler_learns_that_its_client_has_gone(sandbox):
    finished = asyncio.Event()

    async def stream_forever(reader, writer):
        try:
            while True:
                writer.write(bytes(1 << 16))
                await writer.drain()
                await asyncio.sleep(0)
        finally:
            finished.set()

    reader, writer = await sandbox.connect(await sandbox.listen(stream_forever))
    await reader.readexactly(1 << 20)
    writer.close()
    await asyncio.wait_for(finished.wait(), 60)


async def test_connections_are_let_go(sandbox):
    async def reply(reader, writer):
        writer.write(await reader.read(1))

    port = await sandbox.listen(reply)
    for _ in range(600):
        reader, writer = await sandbox.connect(port)
        writer.write(b"x")
        assert await asyncio.wait_for(reader.read(), 60) == b"x"
        writer.close()


async def test_closing_the_sandbox_ends_its_connections_and_handlers(sandbox):
    entered, left = asyncio.Event(), asyncio.Event()

    async def hang(reader, writer):
        entered.set()
        try:
            await asyncio.Future()
        finally:
            left.set()

    reader, writer = await sandbox.connect(await sandbox.listen(hang))
    await entered.wait()
    await sandbox.close()
    assert left.is_set()
    assert await reader.read() == b""
    writer.close()
