"""Serves the host's requests until stdin closes, and then ends every process."""

from __future__ import annotations

import marshal
import os
import sys

from . import functions, loop, marks, ports, processes, store
from .constants import DONE
from .jobs import ChildCommand, Jobs
from .multiplexer import ChannelStream, Multiplexer
from .paths import SandboxPaths
from .processes import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_DUMPABLE = 4


class Supervisor:
    """Each request is a new stream, whose payload names an `on_` method and its arguments."""

    def __init__(self, sandbox: SandboxPaths) -> None:
        self._sandbox = sandbox
        self._jobs = Jobs(sandbox)
        self._outbox = bytearray()
        self._multiplexer = Multiplexer(2, self._outbox.extend, self._accept, loop.PollingNotifier)

    async def serve(self, bytecode: bytes) -> None:
        os.set_blocking(0, False)
        os.set_blocking(1, False)
        loop.start(self._jobs.reap_forever())
        loop.start(self._flush_forever())
        restored = "restored" if os.path.exists(marks.state_file(self._sandbox)) else ""
        hello = "\0".join((self._sandbox.workspace, self._sandbox.home, restored))
        self._multiplexer.open(os.fsencode(hello) + (bytecode and b"\0" + bytecode)).close()
        while (data := loop.read_now(0)) != b"":
            self._multiplexer.receive(data or b"")
            await loop.readable(0)

    async def _flush_forever(self) -> None:
        while True:
            await loop.Wait(lambda: self._outbox)
            data = bytes(self._outbox)
            self._outbox.clear()
            await loop.write_all(1, data)

    def _accept(self, stream: ChannelStream, open_payload: bytes) -> None:
        if open_payload:  # A job's stdio stream has no payload. The request that follows names it.
            name, arguments = marshal.loads(open_payload)
            getattr(self, f"on_{name}")(stream, **arguments)

    def on_command(
        self, control: ChannelStream, io: int, clip_after: int | None, **command: Any
    ) -> None:
        work = ChildCommand(self._sandbox, **command)
        self._jobs.start(control, self._multiplexer.streams[io], work, clip_after)

    def on_function(self, control: ChannelStream, io: int, function: str, **arguments: Any) -> None:
        def work() -> None:
            functions.run_in_fork(self._sandbox, function, arguments)

        self._jobs.start(control, self._multiplexer.streams[io], work, clip_after=None)

    def on_quick(
        self, request: ChannelStream, function: str, stdin: bytes, **arguments: Any
    ) -> None:
        """Run a function without a fork, unless a process could be kept waiting or add files."""
        output = None
        if self._jobs.is_idle():
            output = functions.run_if_quick(self._sandbox, function, stdin, arguments)
        request.close(b"" if output is None else DONE + output)

    def on_terminate(self, request: ChannelStream, tree: int) -> None:
        self._jobs.terminate(tree)
        request.close(b"0")

    def on_kill(self, request: ChannelStream, tree: int) -> None:
        self._jobs.kill(tree)
        request.close(b"0")

    def on_has_orphans(self, request: ChannelStream) -> None:
        request.close(b"%d" % self._jobs.has_orphans())

    def on_oom_kills(self, request: ChannelStream) -> None:
        request.close(b"%d" % (self._sandbox.oom_kills() + self._jobs.oom_kills))

    def on_memory_limit(self, request: ChannelStream) -> None:
        request.close(b"%d" % self._sandbox.memory_limit())

    def on_is_disk_full(self, request: ChannelStream) -> None:
        request.close(b"%d" % self._sandbox.is_disk_full())

    def on_listen(self, request: ChannelStream, port: int) -> None:
        loop.start(ports.listen(self._multiplexer, request, port))

    def on_connect(self, stream: ChannelStream, port: int) -> None:
        loop.start(ports.connect(stream, port))


def _protect_from_own_user() -> None:
    """Keep commands of the same user from interrupting the supervisor or reading its memory.

    They cannot reach its open files through /proc either.
    """
    import ctypes

    # A first process receives only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)):
        sys.exit("cannot protect the supervisor")


def main(root: str, bytecode: bytes) -> None:
    supervise(root, bytecode, adopts_orphans=os.getpid() == 1)
    os._exit(0)


def supervise(root: str, bytecode: bytes = b"", *, adopts_orphans: bool) -> None:
    """Run the supervisor. It hands `bytecode` to the host, for the next sandbox of this image."""
    processes.begin(adopts_orphans=adopts_orphans)
    sandbox = SandboxPaths(root)
    if os.getpid() == 1 and not sandbox.has_own_user:
        _protect_from_own_user()
    if not sandbox.git:
        sys.exit("git is not on its PATH. An image needs sh, git and python3.")
    sandbox.prepare()
    if not os.listdir(sandbox.private):
        store.create(sandbox)
    try:
        loop.run(Supervisor(sandbox).serve(bytecode))
    finally:
        if os.getpid() != 1:  # The kernel does this when a container's first process exits.
            processes.kill(lambda tree: True)
