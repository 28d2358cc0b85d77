"""The log of the requests that a sandbox made."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pytest_reeval.common.host import Trace
from pytest_reeval.common.text import timestamp
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import HttpError, Refused
from pytest_reeval.spec.egress import Egress

MAX_LINES = 10_000
MAX_HOSTS = 1_000
MAX_TEXT_LENGTH = 2_000

LogLine = dict[str, Any]
"""One request as it is written to the attempt's files. It is filled in as the request goes on."""

Via = Literal["tunnel", "decrypted", "http"]

PolicyOwner = Literal["environment", "setup", "seal"]
"""What declared a policy."""


class ActiveRequest(NamedTuple):
    """A request that is under way, and its line in the log."""

    method: str
    origin: ServerAddress
    target: str
    line: LogLine


@dataclass
class PolicyHosts:
    """The hosts that were contacted or blocked while one policy was in force."""

    policy: Egress
    owner: PolicyOwner
    contacted: set[str] = field(default_factory=set)
    blocked: set[str] = field(default_factory=set)


class RequestLog:
    """A bounded log, with the hosts that were contacted or blocked. `mask` hides secrets in it."""

    def __init__(self, trace: Trace, mask: Callable[[str], str], hosts: PolicyHosts) -> None:
        self._trace = trace
        self._mask = mask
        self.lines: list[LogLine] = []
        self.hosts = hosts
        """The policy in force, under which new requests are noted."""

    @contextmanager
    def record(
        self, method: str, origin: ServerAddress, target: str, via: Via
    ) -> Iterator[ActiveRequest]:
        """Log a request. Its line is added at once, so one that never ends is there too."""
        started = time.monotonic()
        line: LogLine = {
            "at": timestamp(datetime.now(UTC)),
            "method": self._clean(method),
            # Queries are left out: they carry signatures and tokens that no redactor knows.
            "url": self._clean(origin.url + target.partition("?")[0]),
            "host": self._clean(origin.host),
            "port": origin.port,
            "via": via,
            "policy": self.hosts.owner,
            "allowed": True,
            "reason": None,
            "status": None,
            "sent": 0,
            "received": 0,
            "substituted": [],
            "ms": None,
        }
        if len(self.lines) < MAX_LINES:
            self.lines.append(line)
        try:
            yield ActiveRequest(method, origin, target, line)
        except HttpError as problem:
            line["allowed"] = not isinstance(problem, Refused)
            line["reason"] = self._clean(str(problem))
            line["status"] = line["status"] or problem.status
            raise
        finally:
            line["ms"] = round((time.monotonic() - started) * 1000, 1)
            if not line["allowed"] and not origin.trusted:
                self._note(self.hosts.blocked, origin)
            outcome = line["reason"] or line["status"] or "no reply"
            self._trace("gateway", f"{line['method']} {line['url']} → {outcome}")

    def note_destination(self, line: LogLine, origin: ServerAddress, target: str) -> None:
        """Correct the line of a request that was rewritten after it had been logged."""
        line["url"] = self._clean(origin.url + target.partition("?")[0])
        line["host"] = self._clean(origin.host)

    def note_contact(self, origin: ServerAddress) -> None:
        self._note(self.hosts.contacted, origin)

    def _note(self, hosts: set[str], origin: ServerAddress) -> None:
        if len(hosts) < MAX_HOSTS:
            hosts.add(self._clean(origin.name))

    def _clean(self, text: str) -> str:
        return self._mask(text)[:MAX_TEXT_LENGTH]
