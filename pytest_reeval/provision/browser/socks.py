"""A SOCKS5 proxy that gives a browser the sandbox's ports and its egress proxy, and no more.

An HTTP proxy would not work, since a browser reuses one connection to it for several hosts.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.spec.egress import is_loopback

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[str, int], Awaitable[Streams]]

_CONNECT_BY_NAME = b"\x05\x01\x00\x03"
_NO_AUTHENTICATION = b"\x05\x00"
_GRANTED = b"\x05\x00\x00\x01" + bytes(6)
_GONE = (OSError, EOFError, ReevalError)


async def refuse(host: str, port: int) -> Streams:
    raise ConnectionRefusedError


def as_the_sandbox(ready: ReadySandbox, app_port: int) -> Dial:
    """Return a function that connects only where a process in the sandbox could."""

    async def dial(host: str, port: int) -> Streams:
        if is_loopback(host):
            # If the sandbox shares the host's network, its other ports are the host's.
            if port != app_port and not ready.sandbox.has_own_loopback:
                raise ConnectionRefusedError
            return await ready.sandbox.connect(port)
        if not re.fullmatch(r"[\w.:-]+", host):
            raise ConnectionRefusedError
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        reader, writer = await ready.sandbox.connect(ready.port)
        writer.write(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
        if (await reader.readuntil(b"\r\n\r\n")).split()[1] != b"200":
            writer.close()
            raise ConnectionRefusedError
        return reader, writer

    return dial


@asynccontextmanager
async def proxy(dial: Dial) -> AsyncIterator[str]:
    """Run a proxy on the host's loopback, and yield its URL."""
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(_serve(reader, writer, dial))
        connections.add(task)
        task.add_done_callback(connections.discard)

    with closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as server:
        try:
            yield f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for task in connections:
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, dial: Dial) -> None:
    with closing(writer), suppress(*_GONE):
        _, methods = await reader.readexactly(2)
        await reader.readexactly(methods)
        writer.write(_NO_AUTHENTICATION)
        # Chromium sends every host as a name, even an address.
        request = await reader.readexactly(5)
        if not request.startswith(_CONNECT_BY_NAME):
            return
        host = (await reader.readexactly(request[4])).decode("latin-1")
        far_reader, far_writer = await dial(host, int.from_bytes(await reader.readexactly(2)))
        with closing(far_writer):
            writer.write(_GRANTED)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(*_GONE):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
