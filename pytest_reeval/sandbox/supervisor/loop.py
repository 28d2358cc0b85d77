"""A minimal event loop, since importing asyncio takes longer than starting a container.

Threads are no alternative, because they count against the sandbox's process limit, which the agent
can use up.
"""

from __future__ import annotations

import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator

    Task = Coroutine["Wait", None, None]
    Condition = Callable[[], object]

PIPE_BYTES = 1 << 20
"""No pipe holds more than this, so one read empties it."""


class Wait:
    """An awaitable that finishes when a condition holds or a file is ready."""

    def __init__(self, condition: Condition, fd: int = -1, events: int = 0) -> None:
        self.condition = condition
        self.fd = fd
        self.events = events

    def __await__(self) -> Generator[Wait, None, None]:
        if not self.condition():
            yield self


class PollingNotifier:
    """The loop tests every condition on each pass, so `notify` has nothing to do."""

    def notify(self) -> None:
        pass

    def until(self, condition: Condition) -> Wait:
        return Wait(condition)


def readable(fd: int, unless: Condition = bool) -> Wait:
    return Wait(unless, fd, select.POLLIN)


def writable(fd: int, unless: Condition = bool) -> Wait:
    return Wait(unless, fd, select.POLLOUT)


def read_now(fd: int) -> bytes | None:
    """Read a non-blocking file. Return None if it has nothing yet, and no bytes at its end."""
    try:
        return os.read(fd, PIPE_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        return b""


async def write_all(fd: int, data: bytes, unless: Condition = bool) -> bool:
    """Write to a non-blocking file. Return False if its reader left or `unless` came true."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            if unless():
                return False
            await writable(fd, unless)
        except OSError:
            return False
    return True


_waiting: dict[Task, Wait] = {}


def start(task: Task) -> None:
    """Run a task until it next waits."""
    try:
        _waiting[task] = task.send(None)
    except StopIteration:
        _waiting.pop(task, None)


def run(main: Task) -> None:
    start(main)
    while main in _waiting:
        for task in [task for task, wait in _waiting.items() if wait.condition()] or _poll():
            start(task)


def _poll() -> list[Task]:
    wanted: dict[int, int] = {}
    for wait in _waiting.values():
        if wait.events:
            wanted[wait.fd] = wanted.get(wait.fd, 0) | wait.events
    poll = select.poll()
    for fd, events in wanted.items():
        poll.register(fd, events)
    ready = dict(poll.poll())
    broken = select.POLLERR | select.POLLHUP
    return [t for t, wait in _waiting.items() if ready.get(wait.fd, 0) & (wait.events | broken)]
