"""One pull or build: its lock, its log, its progress, its retries and its cancellation."""

from __future__ import annotations

import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from docker.errors import APIError, DockerException

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.common.text import clip
from pytest_reeval.sandbox.docker.images.failures import StepFailed, classify
from pytest_reeval.sandbox.docker.images.host_settings import HostSettings
from pytest_reeval.spec.values import show_seconds

T = TypeVar("T")

RETRY_DELAYS = (2.0, 8.0)
HEARTBEAT = 15.0
TIME_LIMIT = 3600.0
LINES_KEPT = 60
LINES_SHOWN = 15
MAX_LINE = 64 * 1024
CHUNK_SIZE = 256 * 1024
"""For streams of files, of which `follow` holds a few dozen chunks."""

_POLL = 0.1
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Cancelled(Exception):
    """Unwinds the building thread once nobody waits for it."""


class ImageJob:
    def __init__(self, doing: str, name: str, host: Host, cancelled: threading.Event) -> None:
        """`doing` reads "building the toolchain"; `name` names the lock and the log."""
        self.settings = HostSettings.read(host.variables)
        self._doing = doing
        self._name = name
        self._host = host
        self._cancelled = cancelled
        self._log_path = host.cache / "images" / f"{name}.log"
        self._tail: deque[str] = deque(maxlen=LINES_KEPT)
        self._unfinished_line = b""
        self._started = self._last_said = time.monotonic()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other thread or process of this user does the same job."""
        from filelock import FileLock, Timeout

        cache = Path(self._host.variables.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        lock = FileLock(cache / "pytest-reeval" / "locks" / f"{self._name}.lock")
        while True:
            try:
                lock.acquire(timeout=_POLL)
                break
            except Timeout:
                self._tick("waiting for another run that is doing the same")
        try:
            yield
        finally:
            lock.release()

    def run(self, work: Callable[[ImageJob], None]) -> None:
        """Do `work`, again if the network failed it."""
        self._started = time.monotonic()
        self._say(f"{self._doing} ...")
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        delays = iter(RETRY_DELAYS)
        with self._log_path.open("w", encoding="utf-8", buffering=1) as self._log:
            while error := self._attempt(work):
                delay = next(delays, None)
                if error.code is not Code.IMAGE_TRANSIENT or delay is None:
                    raise error
                self._say(f"{self._doing}: network error, trying again in {show_seconds(delay)}")
                self._cancelled.wait(delay)
        self._say(f"{self._doing}: done in {self._elapsed()}")

    def follow(self, stream: Iterable[T]) -> Iterator[T]:
        """Iterate over the engine's output, and stay responsive while it is silent."""
        items: queue.Queue[tuple[T] | Exception | None] = queue.Queue(maxsize=64)
        abandoned = threading.Event()

        def read() -> None:
            try:
                for item in stream:
                    items.put((item,))
                    if abandoned.is_set():
                        return
                items.put(None)
            except Exception as error:
                items.put(error)

        threading.Thread(target=read, name="reeval-image-output", daemon=True).start()
        try:
            while True:
                self._tick(self._tail[-1].strip() if self._tail else "")
                if time.monotonic() - self._started > TIME_LIMIT:
                    problem = f"it was still running after {show_seconds(TIME_LIMIT)}"
                    raise StepFailed(problem, "Every step must end by itself, without input.")
                try:
                    match items.get(timeout=_POLL):
                        case None:
                            return
                        case Exception() as error:
                            raise ConnectionError(error)
                        case (item,):
                            yield item
                except queue.Empty:
                    pass
        finally:
            abandoned.set()
            while not items.empty():
                items.get()

    def begin(self, step: str) -> None:
        """Start the output of a step, so that an earlier one's cannot explain its failure."""
        self.write(f"$ {step}\n".encode())
        self._tail.clear()

    def write(self, output: bytes) -> None:
        *lines, rest = re.split(rb"[\r\n]", self._unfinished_line + output)
        self._unfinished_line = rest[:MAX_LINE]
        for line in lines:
            if text := self._clean(line.decode(errors="replace")).rstrip():
                self._log.write(f"{text}\n")
                self._tail.append(clip(text, 400))

    def _attempt(self, work: Callable[[ImageJob], None]) -> ReevalError | None:
        self._tick("")
        self._tail.clear()
        try:
            work(self)
        except StepFailed as failure:
            return self._explain(failure)
        except DockerException as error:
            reason = error.explanation if isinstance(error, APIError) else error
            return self._explain(StepFailed(f"the engine said: {reason}", "Fix that cause."))
        return None

    def _explain(self, failure: StepFailed) -> ReevalError:
        self.write(b"\n")
        code, fix = classify(failure, "\n".join(self._tail))
        headline = self._clean(f"{self._doing} failed: {str(failure).rstrip('.')}. {fix}")
        self._log.write(f"{headline}\n")
        last_lines = [f"  {line}" for line in self._tail][-LINES_SHOWN:]
        return ReevalError(code, "\n".join([headline, *last_lines, f"  log: {self._log_path}"]))

    def _tick(self, status: str) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        if time.monotonic() - self._last_said > HEARTBEAT:
            self._say(f"{self._doing} ({self._elapsed()}) {clip(status, 60)}".rstrip())

    def _say(self, line: str) -> None:
        self._last_said = time.monotonic()
        self._host.say(self._clean(line))

    def _clean(self, text: str) -> str:
        return self.settings.mask(_CONTROLS.sub("", text))

    def _elapsed(self) -> str:
        return show_seconds(time.monotonic() - self._started)
