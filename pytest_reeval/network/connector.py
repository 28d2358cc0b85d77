"""Opening a connection: the look-up, the host's proxy, and TLS."""

from __future__ import annotations

import asyncio
import base64
import os
import socket
import ssl
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import unquote, urlsplit

import h11

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.network.peers import Failed, Headers, ServerPeer
from pytest_reeval.network.settings import proxy_for, tls_context
from pytest_reeval.network.streams import CHUNK, Plain, Stream, Tls
from pytest_reeval.spec.egress import (
    USERS_MACHINE,
    as_address,
)

CONNECT_SECONDS = 30
"""For all of a connection's steps: the look-up, each address, a proxy and TLS."""


ADDRESS_SECONDS = 10


# Slow look-ups by one agent must not use up the threads that every attempt shares.
_RESOLVERS = ThreadPoolExecutor(32, "reeval-resolver")


Scheme = Literal["http", "https", "tunnel"]


@dataclass(frozen=True)
class ServerAddress:
    scheme: Scheme
    host: str
    port: int

    trusted: bool = False
    """Named by the user, as a model's `base_url` is. The policy is for what a sandbox names."""

    @classmethod
    def parse(cls, url: str, *, trusted: bool = False) -> Self:
        """Raises `ValueError`."""
        parts = urlsplit(url)
        schemes: dict[str, Scheme] = {"http": "http", "https": "https", "tunnel": "tunnel"}
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if parts.scheme not in schemes or not parts.hostname or not port:
            raise ValueError(url)
        return cls(schemes[parts.scheme], parts.hostname.removesuffix("."), port, trusted)

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """As a Host header has it."""
        usual = {"http": ":80", "https": ":443", "tunnel": ""}[self.scheme]
        return self.host_and_port.removesuffix(usual)

    @property
    def url(self) -> str:
        return self.authority if self.scheme == "tunnel" else f"{self.scheme}://{self.authority}"

    @property
    def name(self) -> str:
        """As it would be listed in a policy."""
        return self.host_and_port if self.host == USERS_MACHINE else self.host


async def resolve(host: str) -> list[str]:
    found = await asyncio.wrap_future(_RESOLVERS.submit(socket.getaddrinfo, host, None))
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def connect(address: str, port: int) -> Stream:
    return Plain(*await asyncio.open_connection(address, port, limit=CHUNK))


class Connector:
    """Connects wherever it is told to. A subclass can refuse some addresses."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    async def open(self, origin: ServerAddress) -> Stream:
        """Connect to an origin. For plain HTTP, that may be to the host's proxy instead."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await self._open(origin)
        except (OSError, UnicodeError) as error:
            raise Failed(f"cannot reach {origin.authority}: {_describe(error)}") from None
        except ReevalError as error:
            raise Failed(error.message) from None

    def address(self, origin: ServerAddress, target: str) -> tuple[str, Headers]:
        """The target and first headers of a request that goes over a stream from `open`."""
        headers = [(b"Host", origin.authority.encode())]
        if origin.scheme == "http" and (proxy := self._proxy(origin)):
            return origin.url + target, headers + _proxy_login(proxy)
        return target, headers

    def _proxy(self, origin: ServerAddress) -> str | None:
        if origin.host == USERS_MACHINE:
            return None
        scheme = "http" if origin.scheme == "http" else "https"
        return proxy_for(f"{scheme}://{origin.host_and_port}", self._variables)

    async def _open(self, origin: ServerAddress) -> Stream:
        proxy = self._proxy(origin)
        if not proxy:
            return await self._secure(await _first(await self._addresses(origin), origin), origin)
        if not origin.trusted:
            # Behind a proxy, outside names often resolve only there.
            with suppress(socket.gaierror):
                await self._addresses(origin)
        try:
            hop = ServerAddress.parse(proxy, trusted=True)
            stream = await self._secure(await _first(await self._addresses(hop), hop), hop)
        except (OSError, ValueError) as error:
            raise Failed(f"cannot reach the host's proxy: {_describe(error)}") from None
        if origin.scheme == "http":
            return stream
        return await self._secure(await _tunnel(stream, origin, _proxy_login(proxy)), origin)

    async def _addresses(self, origin: ServerAddress) -> list[str]:
        if origin.host == USERS_MACHINE:
            return ["127.0.0.1", "::1"]
        return [origin.host] if as_address(origin.host) else await resolve(origin.host)

    async def _secure(self, stream: Stream, origin: ServerAddress) -> Stream:
        if origin.scheme != "https":
            return stream
        try:
            tls = Tls(stream, await asyncio.to_thread(tls_context, self._variables), origin.host)
            await tls.shake_hands()
        except BaseException:
            stream.close()
            raise
        return tls


async def _first(addresses: Sequence[str], origin: ServerAddress) -> Stream:
    """The first address that answers. IPv6 goes last, as the more likely to be a dead end."""
    failures = []
    for address in sorted(addresses, key=lambda address: ":" in address):
        try:
            async with asyncio.timeout(ADDRESS_SECONDS):
                return await connect(address, origin.port)
        except OSError as error:
            failures.append(error)
    raise failures[0]


async def _tunnel(stream: Stream, origin: ServerAddress, login: Headers) -> Stream:
    proxy = ServerPeer(stream, "the host's proxy")
    target = origin.host_and_port.encode()
    try:
        request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *login])
        await proxy.send(request, h11.EndOfMessage())
        status = (await proxy.response()).status_code
        if not 200 <= status < 300:
            raise Failed(f"the host's proxy answered {status} for {origin.host_and_port}")
    except BaseException:
        stream.close()
        raise
    return proxy.switch()


def _proxy_login(proxy: str) -> Headers:
    parts = urlsplit(proxy)
    if not parts.username:
        return []
    login = unquote(f"{parts.username}:{parts.password or ''}")
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]


def _describe(error: Exception) -> str:
    match error:
        case socket.gaierror():
            return "the name does not resolve"
        case ssl.SSLCertVerificationError():
            fix = "If your own authority signed it, set SSL_CERT_FILE on the host"
            return f"its certificate is not trusted ({error.verify_message}). {fix}."
        case ssl.SSLError():
            return f"TLS failed ({error.reason})"
        case TimeoutError():
            return "timed out"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
    return str(error)
