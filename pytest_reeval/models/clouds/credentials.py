"""Get credentials from a cloud's standard chain, keep them, and renew them before they expire."""

from __future__ import annotations

import asyncio
import math
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.common.text import clip
from pytest_reeval.models.loose_json import dig, load
from pytest_reeval.spec.values import show_seconds

TIMEOUT_SECONDS: float = 90

RENEWAL_SECONDS = 300
"""How long before they expire credentials are renewed, if they last twice as long or more."""

MAX_MESSAGE_LENGTH = 400

_SCRIPT = Path(__file__).with_name("credential_chains.py")
_MAY_BE_A_SECRET = re.compile(r"[\w+/=~.%-]{16,}")
_ABOUT_AN_UNUSED_SOURCE = re.compile(
    r"^\s+\w+Credential: (?!.*AADSTS).*(unavailable|not found|not be found|installed|No accounts)"
    r"|^(Attempted credentials|Visit https|To mitigate this issue)"
)
_WORDS = re.compile(r"(?:[\W_]*(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+)\d{0,6}+(?![a-z]))*+\W*")


class ChainFailed(Exception):
    """A cloud's library found no credentials, or could not renew them."""


@dataclass(frozen=True, repr=False)
class Credentials:
    """A bearer token, or AWS's access key and secret key with any session token."""

    token: str = ""
    access_key: str = ""
    secret_key: str = ""

    quota_project: str = ""
    """The project that Google counts a user's requests against."""

    expires_at: float = math.inf


class CredentialChain:
    """The credentials of one identity. Requests that need new ones share one renewal."""

    def __init__(self, arguments: tuple[str, ...], variables: Mapping[str, str]) -> None:
        self._arguments = arguments
        self._variables = variables
        self._current: Credentials | None = None
        self._renew_at = 0.0
        self._renewal: asyncio.Task[Credentials | ChainFailed] | None = None

    async def get(self) -> Credentials:
        if self._current and time.time() < self._renew_at:
            return self._current
        renewal = self._renewal
        if not renewal or renewal.done() or renewal.get_loop() is not asyncio.get_running_loop():
            renewal = self._renewal = asyncio.create_task(self._renew())
        # The task returns its error, as every request that waits for it may have been cancelled.
        if isinstance(result := await asyncio.shield(renewal), ChainFailed):
            raise result
        return result

    def discard(self, rejected: Credentials) -> None:
        """Forget credentials that the cloud rejected, unless they have been renewed since."""
        if self._current is rejected:
            self._current = None

    async def _renew(self) -> Credentials | ChainFailed:
        try:
            self._current = await _fetch(self._arguments, self._variables)
        except ChainFailed as error:
            # The old credentials outlast a short outage of the service that issues them.
            if not self._current or self._current.expires_at <= time.time():
                return error
        expires_at = self._current.expires_at
        self._renew_at = expires_at - min(RENEWAL_SECONDS, (expires_at - time.time()) / 2)
        return self._current


_chains: dict[object, CredentialChain] = {}


def chain_for(arguments: tuple[str, ...], variables: Mapping[str, str]) -> CredentialChain:
    """Return this process's one chain for these arguments of `credential_chains.py`."""
    key = arguments, frozenset(variables.items())
    return _chains.setdefault(key, CredentialChain(arguments, variables))


async def _fetch(arguments: tuple[str, ...], variables: Mapping[str, str]) -> Credentials:
    # With -P, the script's neighbour azure.py does not hide the library of that name. In a session
    # of its own, the library has no terminal on which to ask for a code.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", str(_SCRIPT), *arguments),
        env=variables,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
    except TimeoutError:
        raise ChainFailed(f"there was no answer in {show_seconds(TIMEOUT_SECONDS)}") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    found = load(output.rstrip().rpartition(b"\n")[2])
    if not isinstance(found, dict) or "error" in found:
        said = dig(found, "error") or f"the library exited with code {process.returncode}"
        raise ChainFailed(without_secrets(said, variables))
    credentials = Credentials(**{name: value for name, value in found.items() if value})
    if re.search(r"[^!-~]", f"{credentials.token}{credentials.access_key}{credentials.secret_key}"):
        raise ChainFailed("they have whitespace or an odd character in them")
    return credentials


def without_secrets(said: str, variables: Mapping[str, str]) -> str:
    """Return a library's error on one line, without anything that looks like a key or a token.

    An error may quote a secret from a file that only the library has read, which no redactor knows.
    """
    harmless = {
        value
        for name, value in variables.items()
        if not looks_secret(name) or name == "GOOGLE_APPLICATION_CREDENTIALS"
    }

    def masked(match: re.Match[str]) -> str:
        text = match[0]
        is_harmless = text.rstrip(".") in harmless or _WORDS.fullmatch(text)
        return text if is_harmless else "[REDACTED]"

    # Azure lists every source of credentials, and those that are not set up would hide the reason.
    lines = [line for line in said.splitlines() if not _ABOUT_AN_UNUSED_SOURCE.search(line)]
    printable = "".join(c if c.isprintable() else " " for c in " ".join(lines) or said)
    return clip(_MAY_BE_A_SECRET.sub(masked, " ".join(printable.split())), MAX_MESSAGE_LENGTH)
