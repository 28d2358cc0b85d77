import asyncio
import socket
from contextlib import closing

from pytest_reeval.provision.browser import socks

from ...damage import damaged_bytes, in_pieces, rounds

GREETING = b"\x05\x01\x00"
REQUEST = b"\x05\x01\x00\x03\x08app.test\x1f\x90"


async def test_a_damaged_handshake_ends_its_own_connection_and_no_more():
    dialled, crashes = [], []
    asyncio.get_running_loop().set_exception_handler(lambda loop, crash: crashes.append(crash))

    async def dial(host, port):
        """Connects to nothing: the far end has said its piece and gone."""
        dialled.append((host, port))
        near, far = socket.socketpair()
        with far:
            far.sendall(b"page")
        return await asyncio.open_connection(sock=near)

    async def ask(pieces, *, hang_up):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        with closing(writer):
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0)
            if hang_up:
                writer.write_eof()
            return await asyncio.wait_for(reader.read(), 60)

    async with socks.proxy(dial) as url:
        for chance in rounds(200):
            pieces = in_pieces(damaged_bytes(GREETING + REQUEST, chance), chance)
            [answer] = await asyncio.gather(ask(pieces, hang_up=True), return_exceptions=True)
            assert isinstance(answer, bytes | OSError)
            assert not isinstance(answer, TimeoutError)
        answer = await ask(in_pieces(GREETING + REQUEST, chance), hang_up=False)

    assert answer.endswith(b"page")
    assert dialled[-1] == ("app.test", 8080)
    assert crashes == []
