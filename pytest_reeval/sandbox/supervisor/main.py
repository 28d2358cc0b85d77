"""Serve the host's requests until stdin closes, then end every process."""

from __future__ import annotations

import marshal
import os
import sys

from . import functions, loop, marks, ports, processes, store
from .children import ChildCommand
from .constants import DONE
from .jobs import Jobs
from .multiplexer import ChannelStream, Multiplexer
from .paths import SandboxPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal

_PR_SET_DUMPABLE = 4


class Supervisor:
    """A request is a stream that greets with the name of an `on_` method, and its arguments."""

    def __init__(self, place: SandboxPaths) -> None:
        self._place = place
        self._jobs = Jobs(place)
        self._outbox = bytearray()
        self._link = Multiplexer(2, self._outbox.extend, self._accept, loop.PollingNotifier)

    async def serve(self, bytecode: bytes) -> None:
        os.set_blocking(0, False)
        os.set_blocking(1, False)
        loop.start(self._jobs.reap_forever())
        loop.start(self._flush_forever())
        thawed = "thawed" if os.path.exists(marks.state_file(self._place)) else ""
        hello = "\0".join((self._place.workspace, self._place.home, thawed))
        self._link.open(os.fsencode(hello) + (bytecode and b"\0" + bytecode)).close()
        while (data := loop.read_now(0)) != b"":
            self._link.receive(data or b"")
            await loop.readable(0)

    async def _flush_forever(self) -> None:
        while True:
            await loop.Wait(lambda: self._outbox)
            data = bytes(self._outbox)
            self._outbox.clear()
            await loop.write_all(1, data)

    def _accept(self, stream: ChannelStream, greeting: bytes) -> None:
        if greeting:  # A job's second stream has none: the request that follows names it.
            name, arguments = marshal.loads(greeting)
            getattr(self, f"on_{name}")(stream, **arguments)

    def on_command(
        self, control: ChannelStream, io: int, clip_after: int | None, **command: Any
    ) -> None:
        work = ChildCommand(self._place, **command)
        self._jobs.start(control, self._link.streams[io], work, clip_after)

    def on_function(self, control: ChannelStream, io: int, function: str, **arguments: Any) -> None:
        def work() -> None:
            functions.run_in_fork(self._place, function, arguments)

        self._jobs.start(control, self._link.streams[io], work, clip_after=None)

    def on_quick(
        self, request: ChannelStream, function: str, stdin: bytes, **arguments: Any
    ) -> None:
        """Only while nothing runs that could be kept waiting, or make the work grow."""
        output = None
        if self._jobs.is_idle():
            output = functions.run_if_quick(self._place, function, stdin, arguments)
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
        request.close(b"%d" % (self._place.oom_kills() + self._jobs.oom_kills))

    def on_memory_limit(self, request: ChannelStream) -> None:
        request.close(b"%d" % self._place.memory_limit())

    def on_is_disk_full(self, request: ChannelStream) -> None:
        request.close(b"%d" % self._place.is_disk_full())

    def on_listen(self, request: ChannelStream, port: int) -> None:
        loop.start(ports.listen(self._link, request, port))

    def on_connect(self, stream: ChannelStream, port: int) -> None:
        loop.start(ports.connect(stream, port))


def _keep_own_user_out() -> None:
    """Deny commands that share our user the supervisor's memory, its open files and Ctrl-C."""
    import ctypes

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A first process gets only signals it handles.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)):
        sys.exit("cannot protect the supervisor")


def main(root: str, bytecode: bytes) -> None:
    supervise(root, bytecode, adopts_orphans=os.getpid() == 1)
    os._exit(0)


def supervise(root: str, bytecode: bytes = b"", *, adopts_orphans: bool) -> None:
    """`bytecode` is for the host to send to the next sandbox of this image."""
    processes.begin(adopts_orphans=adopts_orphans)
    place = SandboxPaths(root)
    if os.getpid() == 1 and not place.has_own_user:
        _keep_own_user_out()
    if not place.git:
        sys.exit("git is not on its PATH. An image needs sh, git and python3.")
    place.prepare()
    if not os.listdir(place.private):
        store.create(place)
    try:
        loop.run(Supervisor(place).serve(bytecode))
    finally:
        if os.getpid() != 1:  # The kernel does this when a container's first process exits.
            processes.kill(lambda tree: True)
