"""The connection underneath an execnet gateway."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

READ_BYTES = 1 << 18


def watch_connection(gateway: Any, on_data: Callable[[], None]) -> None:
    """Call `on_data` whenever data arrives, and let several threads send at once."""
    io, lock = gateway._io, threading.Lock()
    read, write = io.read, io.write

    def read_in_pieces(size: int) -> bytes:
        # A large artifact on a slow network must not be taken for silence.
        pieces = []
        for start in range(0, size, READ_BYTES):
            pieces.append(read(min(READ_BYTES, size - start)))
            on_data()
        return b"".join(pieces)

    def write_whole(data: bytes) -> None:
        # On a socket, execnet would interleave the messages of two threads.
        with lock:
            write(data)

    io.read, io.write = read_in_pieces, write_whole


def disconnect(gateway: Any) -> None:
    """Close a connection from this side, so that every thread that waits on it wakes up."""
    io = gateway._io
    if hasattr(io, "sock"):
        io.close_read()
        io.close_write()
    elif hasattr(io, "popen"):
        io.kill()
