"""Writes the output of a Dockerfile's build to its job's log."""

from __future__ import annotations

import base64
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from pytest_reeval.common.text import clip
from pytest_reeval.sandbox.docker.images.job import LINES_KEPT, ImageJob

_PLAIN_STEP = re.compile(r"(?:\[\d+/\d+\] )?step \d+/\d+ ?: (.*)", re.IGNORECASE)
_BUILDKIT_STEP = re.compile(r"\[(?:[^\]]* )?\d+/\d+\] (.*)", re.DOTALL)
_OUR_FLAG = re.compile(r" --mount=\S*target=/reeval-host\S*|( --|,)from=pytest-reeval-\S*")

# These are the numbers of the fields that we read in BuildKit's StatusResponse message.
_STEPS, _LOGS = 1, 3
_ID, _NAME, _STARTED, _ERROR, _OUTPUT = 1, 3, 5, 7, 4


class BuildProgress:
    def __init__(self, job: ImageJob) -> None:
        self._job = job
        self._names: dict[bytes, str] = {}
        self._recent: defaultdict[bytes, deque[bytes]] = defaultdict(
            lambda: deque(maxlen=LINES_KEPT)
        )
        self._shown: bytes | None = None
        self._failed: bytes | None = None
        self._interrupted: set[bytes | None] = set()

    @property
    def has_begun(self) -> bool:
        """Whether the builder understood the Dockerfile, and started an instruction."""
        return bool(self._names)

    def follow(self, lines: Iterable[bytes]) -> str | None:
        """Log a build's output to its end, and return its error if it failed."""
        problem = None
        for event in self._job.follow(map(json.loads, filter(None, lines))):
            output = event.get("stream", "")
            if "error" in event:
                problem = event["error"]
            elif event.get("id") == "moby.buildkit.trace":
                self._read_status(base64.b64decode(event["aux"] or ""))
            elif step := _PLAIN_STEP.match(output):
                self._failed = output.encode(errors="replace")
                self._begin(self._failed, step[1])
            elif not output.startswith(("-->", " --->", "Removing intermediate container")):
                self._job.write(output.encode(errors="replace"))
        if problem is None or self._failed not in self._names:
            return problem
        if self._failed in self._interrupted:
            # Stages run side by side, so the last lines of the log may be another step's.
            self._job.begin(self._names[self._failed])
            self._job.write(b"".join(self._recent[self._failed]))
        return f"`{clip(self._names[self._failed], 200)}`: {problem}"

    def _read_status(self, message: bytes) -> None:
        for number, part in _fields(message):
            fields = dict(_fields(part)) if number in (_STEPS, _LOGS) else {}
            id = fields.get(_ID, b"")
            if number == _LOGS and id in self._names:
                self._show(id)
                self._recent[id].append(fields.get(_OUTPUT, b""))
                self._job.write(self._recent[id][-1])
            elif number == _STEPS and _STARTED in fields:
                step = _BUILDKIT_STEP.fullmatch(fields.get(_NAME, b"").decode(errors="replace"))
                if step and id not in self._names:
                    self._begin(id, step[1])
                if _ERROR in fields and b"context canceled" not in fields[_ERROR]:
                    self._failed = self._failed or id

    def _begin(self, id: bytes, instruction: str) -> None:
        self._names[id] = _OUR_FLAG.sub("", instruction)
        self._show(id)

    def _show(self, id: bytes) -> None:
        if id != self._shown:
            self._interrupted.add(self._shown)
            self._shown = id
            self._job.begin(self._names[id])


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and bytes of each field of a protobuf message that is not a number."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while True:
            byte, at = message[at], at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    # These messages have only two of the wire types: varints, and bytes after their length.
    while at < len(message):
        key, size = varint(), varint()
        if key & 7 == 2:
            yield key >> 3, message[at : at + size]
            at += size
