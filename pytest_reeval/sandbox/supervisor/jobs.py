"""Child processes, with their stdio relayed to the host.

A job is either a command or one of the supervisor's own functions.
"""

from __future__ import annotations

import os
import time

from . import loop, processes
from .children import ChildCommand, be_child
from .clip import Clip
from .multiplexer import ChannelStream
from .paths import SandboxPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
else:
    import _signal as signal


class Job:
    """`io` carries stdin and stdout. `control` carries stderr, and closes with the exit code."""

    def __init__(
        self,
        control: ChannelStream,
        io: ChannelStream,
        work: Callable[[], None],
        clip_after: int | None,
        fork: Callable[[], int],
    ) -> None:
        self.tree = control.id
        self.exit_code: int | None = None
        self.earlier_oom_kills: int | None = None
        """The machine's count when it began. None once the supervisor itself has killed it."""
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        theirs = stdin[0], stdout[1], stderr[1]
        self.pid = (isinstance(work, ChildCommand) and work.spawn(self.tree, theirs)) or fork()
        if self.pid == 0:
            be_child(self.tree, theirs, work)
        processes.watch(self.tree, self.pid)
        for fd in theirs:
            os.close(fd)
        for fd in (stdin[1], stdout[0], stderr[0]):
            os.set_blocking(fd, False)
        loop.start(self._feed(io, stdin[1]))
        loop.start(self._relay(stdout[0], io, clip_after))
        loop.start(self._relay(stderr[0], control, clip_after))

    def has_exited(self) -> bool:
        return self.exit_code is not None

    async def _feed(self, stream: ChannelStream, fd: int) -> None:
        while data := await stream.read():
            await loop.write_all(fd, data, unless=self.has_exited)
        os.close(fd)

    async def _relay(self, fd: int, stream: ChannelStream, clip_after: int | None) -> None:
        """Pass output on until the job itself exits, whoever else still holds the pipe.

        Of what comes after the first `clip_after` bytes, only the start and the end are passed on.
        """
        kept, passed = Clip(), 0
        data: bytes | None = None
        is_last = False
        while not is_last and data != b"":
            await loop.readable(fd, unless=self.has_exited)
            is_last = self.has_exited()
            data = loop.read_now(fd)
            if clip_after is not None and passed >= clip_after:
                kept.add(data or b"")
            else:
                passed += len(data or b"")
                await stream.write(data or b"")
        loop.start(_discard(fd))
        await stream.write(bytes(kept))
        await loop.Wait(self.has_exited)
        stream.close(str(self.exit_code).encode())


async def _discard(fd: int) -> None:
    """Closing the pipe would kill a child that was left running, when it next prints."""
    while loop.read_now(fd) != b"":
        await loop.readable(fd)
    os.close(fd)


class Jobs:
    def __init__(self, place: SandboxPaths) -> None:
        self._place = place
        self._running: dict[int, Job] = {}
        self._refused_forks = 0
        self.oom_kills = 0
        """Without a cgroup: the jobs that died of SIGKILL while the kernel killed for memory."""

    def start(
        self,
        control: ChannelStream,
        io: ChannelStream,
        work: Callable[[], None],
        clip_after: int | None,
    ) -> None:
        self._place.repair()
        earlier = self._place.machine_oom_kills()
        job = Job(control, io, work, clip_after, self._fork)
        job.earlier_oom_kills = earlier
        self._running[job.pid] = job

    def terminate(self, tree: int) -> None:
        """Kill a job's own process, and none of its children."""
        for job in self._running.values():
            if job.tree == tree:
                job.earlier_oom_kills = None
                processes.send(job.pid, signal.SIGKILL)

    def kill(self, tree: int) -> None:
        self.terminate(tree)  # It may be so new that it has yet to join its tree.
        processes.kill(lambda other: other == tree)

    def is_idle(self) -> bool:
        return not self._running and not processes.living()

    def has_orphans(self) -> bool:
        running = {job.tree for job in self._running.values()}
        return not running.issuperset(processes.living().values())

    async def reap_forever(self) -> None:
        wakeup, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        while True:
            await loop.readable(wakeup)
            os.read(wakeup, 4096)
            self._reap()

    def _reap(self) -> None:
        """Collect jobs, and the orphans that a container's first process inherits."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if job := self._running.pop(pid, None):
                killer = os.WIFSIGNALED(status) and os.WTERMSIG(status)
                job.exit_code = 128 + killer if killer else os.WEXITSTATUS(status)
                if job.exit_code == 128 + signal.SIGKILL and job.earlier_oom_kills is not None:
                    self.oom_kills += self._place.machine_oom_kills() > job.earlier_oom_kills

    def _fork(self) -> int:
        """Checks must still run after the agent has used up the process limit, so make room."""
        while (self._place.is_crowded() or self._is_under_fork_bomb()) and self._kill_largest():
            pass
        while True:
            try:
                return os.fork()
            except BlockingIOError:
                if not self._kill_largest():
                    raise

    def _is_under_fork_bomb(self) -> bool:
        """Whether forks keep being refused. A bomb dies back and regrows, so it may look small."""
        if (before := self._place.refused_forks()) == self._refused_forks:
            return False
        for _ in range(20):
            self._reap()
            time.sleep(0.01)
        self._refused_forks = self._place.refused_forks()
        return self._refused_forks > before

    def _kill_largest(self) -> bool:
        self._reap()
        if (tree := processes.largest()) is None:
            return False
        self.kill(tree)
        self._reap()
        self._refused_forks = self._place.refused_forks()
        return True
