"""Let a sandbox use secrets without holding them.

The sandbox gets a placeholder. The egress proxy replaces it with the real value in the headers of
requests to the secret's hosts, and replaces the value with the placeholder in their replies.
"""

from __future__ import annotations

import base64
import hmac
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import Headers
from pytest_reeval.network.swap import Swapper, masks
from pytest_reeval.spec.egress import USERS_MACHINE, matches

_BASIC = re.compile(rb"(basic +)(\S+)", re.IGNORECASE)


@dataclass(frozen=True)
class _BrokeredSecret:
    name: str
    placeholder: bytes
    value: bytes = field(repr=False)
    hosts: Sequence[str]
    checks_only: bool

    def is_for(self, origin: ServerAddress) -> bool:
        return any(matches(pattern, origin.host, origin.port) for pattern in self.hosts)


class Broker:
    """The brokered secrets of one sandbox. A broker with none is false."""

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._secrets: list[_BrokeredSecret] = []
        self._checks_running = 0
        self.masks: dict[bytes, bytes] = {}
        """Each real value, as a server might echo it, and its placeholder."""

    def add(self, name: str, value: str, hosts: Sequence[str], checks_only: bool) -> str:
        """Add a secret, and return its placeholder."""
        if not value or value != value.strip() or re.search(r"[\x00-\x1f\x7f]", value):
            problem = "is empty, or has a line break or outer spaces, so it cannot go in a header"
            raise ReevalError(Code.BAD_CREDENTIALS, f"{name} {problem}. Set it again as one line.")
        raw = value.encode(errors="surrogateescape")
        digest = hmac.digest(self._seed, b"placeholder\0%s\0%s" % (name.encode(), raw), "sha256")
        placeholder = f"reeval_secret_{digest[:16].hex()}"
        self._secrets.append(_BrokeredSecret(name, placeholder.encode(), raw, hosts, checks_only))
        self.masks |= masks(value, placeholder)
        return placeholder

    def __bool__(self) -> bool:
        return bool(self._secrets)

    @contextmanager
    def checking(self) -> Iterator[None]:
        self._checks_running += 1
        try:
            yield
        finally:
            self._checks_running -= 1

    @property
    def is_checking(self) -> bool:
        return self._checks_running > 0

    def covers(self, origin: ServerAddress) -> bool:
        """Return whether secrets go to a server. Plain HTTP is allowed only to this machine."""
        is_safe = origin.scheme != "http" or origin.host == USERS_MACHINE
        return is_safe and any(secret.is_for(origin) for secret in self._secrets)

    def reveal(self, origin: ServerAddress, headers: Headers) -> tuple[Headers, list[str], Swapper]:
        """Put the real values into a request's headers.

        Return the new headers, the names of the secrets that were used, and the swapper that hides
        the values again in the reply.
        """
        usable = [
            secret
            for secret in self._secrets
            if secret.is_for(origin) and (self.is_checking or not secret.checks_only)
        ]
        used: dict[str, None] = {}
        undo = dict(self.masks)

        def swap(text: bytes) -> bytes:
            for secret in usable:
                if secret.placeholder in text:
                    used[secret.name] = None
                    text = text.replace(secret.placeholder, secret.value)
            return text

        def swap_header(value: bytes) -> bytes:
            if basic := _BASIC.fullmatch(value):
                with suppress(ValueError):
                    login = base64.b64decode(basic[2], validate=True)
                    if (real := swap(login)) != login:
                        token = base64.b64encode(real)
                        undo.update(masks(token.decode(), basic[2].decode()))
                        return basic[1] + token
            return swap(value)

        revealed = [(name, swap_header(value)) for name, value in headers]
        return revealed, list(used), Swapper(undo)
