"""How a job's process comes to be."""

from __future__ import annotations

import os
import sys

from . import processes
from .constants import REFUSED
from .paths import SandboxPaths, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import NoReturn

    Stdio = tuple[int, int, int]
else:
    import _signal as signal


_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class CannotStart(Exception):
    pass


def be_child(tree: int, stdio: Stdio, work: Callable[[], None]) -> NoReturn:
    exit_code = 1
    try:
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        signal.set_wakeup_fd(-1)
        os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
        processes.plant(tree)
        work()
        exit_code = 0
    except Exception as error:
        exit_code = REFUSED if isinstance(error, CannotStart) else 1
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(exit_code)


class ChildCommand:
    def __init__(self, place: SandboxPaths, argv: list[str], env: dict[str, str], cwd: str) -> None:
        self._place = place
        self._argv = argv
        self._env = {**place.env, **env}
        self._cwd = cwd

    def __call__(self) -> NoReturn:
        """Become the command. One that cannot start exits as it would from a shell."""
        self._place.become_agent()
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(self._enter(), self._argv, self._env)
        except OSError as error:
            culprit = error.filename or self._argv[0]
            print(f"{culprit}: {error.strerror}", file=sys.stderr, flush=True)
            os._exit(127 if isinstance(error, FileNotFoundError) else 126)

    def spawn(self, tree: int, stdio: Stdio) -> int | None:
        """Start it without the cost of a fork. None if it takes one, if only to say what is wrong.

        A container's always do: they change their user, and the agent could stop a child that
        the supervisor is waiting on.
        """
        if self._place.root == "/":
            return None
        processes.tag(tree)
        try:
            return os.posix_spawn(
                self._enter(),
                self._argv,
                self._env,
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(stdio)],
                setsid=True,
                setsigdef=_IGNORED_BY_PYTHON,
            )
        except (OSError, ValueError, NotImplementedError):
            return None
        finally:
            processes.tag(None)
            os.chdir("/")

    def _enter(self) -> str:
        """Go to its folder, and find its program from there."""
        os.chdir(self._cwd)
        name = self._argv[0]
        return name if "/" in name else which(name, self._env["PATH"])
