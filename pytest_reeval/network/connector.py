"""Open a connection to a server: the DNS look-up, the upstream proxy, and TLS."""

from __future__ import annotations

import asyncio
import base64
import os
import socket
import ssl
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote, urlsplit

import h11

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.network.peers import Failed, Headers, ServerPeer
from pytest_reeval.network.settings import tls_context, upstream_proxy_for
from pytest_reeval.network.streams import CHUNK_BYTES, SocketStream, Stream, TlsStream
from pytest_reeval.spec.egress import USERS_MACHINE, as_address

CONNECT_SECONDS = 30
"""The limit on all steps together: the look-up, each address, the upstream proxy and TLS."""


ADDRESS_SECONDS = 10
"""The limit on connecting to one address, after which the next is tried."""


# Slow look-ups by one agent must not use up the threads that every attempt shares.
_RESOLVERS = ThreadPoolExecutor(32, "reeval-resolver")


_DEFAULT_PORTS = {"http": 80, "https": 443, "tunnel": 0}


@dataclass(frozen=True)
class ServerAddress:
    """The scheme, host and port of a server."""

    scheme: str
    """"http", "https", or "tunnel" for the target of a CONNECT, whose protocol is unknown."""

    host: str
    port: int

    trusted: bool = False
    """Whether the user gave the address, as with `base_url`, so that no policy applies to it."""

    @classmethod
    def parse(cls, url: str, *, trusted: bool = False) -> Self:
        """Read the address from a URL. Raise `ValueError` if it has no valid host and port."""
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or not port:
            raise ValueError(url)
        return cls(parts.scheme, parts.hostname.removesuffix("."), port, trusted)

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """The host and port as a Host header has them."""
        return self.host_and_port.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @property
    def url(self) -> str:
        return self.authority if self.scheme == "tunnel" else f"{self.scheme}://{self.authority}"

    @property
    def name(self) -> str:
        """The name by which an egress policy would list this server."""
        return self.host_and_port if self.host == USERS_MACHINE else self.host


async def resolve(host: str) -> list[str]:
    found = await asyncio.wrap_future(_RESOLVERS.submit(socket.getaddrinfo, host, None))
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def connect(address: str, port: int) -> Stream:
    return SocketStream(*await asyncio.open_connection(address, port, limit=CHUNK_BYTES))


class Connector:
    """Opens connections to any server. A subclass can refuse some addresses."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    async def open(self, origin: ServerAddress) -> Stream:
        """Connect to a server, or for plain HTTP to the upstream proxy if there is one."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await self._open(origin)
        except (OSError, UnicodeError) as error:
            raise Failed(f"cannot reach {origin.authority}: {_describe(error)}") from None
        except ReevalError as error:
            raise Failed(error.message) from None

    def target_and_headers(self, origin: ServerAddress, target: str) -> tuple[str, Headers]:
        """Return the target and the first headers of a request on a stream from `open`."""
        headers = [(b"Host", origin.authority.encode())]
        if origin.scheme == "http" and (proxy := self._upstream_proxy(origin)):
            return origin.url + target, headers + _proxy_login(proxy)
        return target, headers

    def _upstream_proxy(self, origin: ServerAddress) -> str | None:
        if origin.host == USERS_MACHINE:
            return None
        scheme = "http" if origin.scheme == "http" else "https"
        return upstream_proxy_for(f"{scheme}://{origin.host_and_port}", self._variables)

    async def _open(self, origin: ServerAddress) -> Stream:
        proxy = self._upstream_proxy(origin)
        if not proxy:
            return await self._open_directly(origin)
        if not origin.trusted:
            # The look-up lets a subclass refuse the address. It may fail, because outside names
            # often resolve only on the upstream proxy.
            with suppress(socket.gaierror):
                await self._addresses(origin)
        try:
            stream = await self._open_directly(ServerAddress.parse(proxy, trusted=True))
        except (OSError, ValueError) as error:
            raise Failed(f"cannot reach the upstream proxy: {_describe(error)}") from None
        if origin.scheme == "http":
            return stream
        return await self._start_tls(await _tunnel(stream, origin, _proxy_login(proxy)), origin)

    async def _open_directly(self, origin: ServerAddress) -> Stream:
        """Connect to the first of the server's addresses that answers."""
        failures = []
        # IPv6 addresses are tried last, because they are more often unreachable.
        for address in sorted(await self._addresses(origin), key=lambda address: ":" in address):
            try:
                async with asyncio.timeout(ADDRESS_SECONDS):
                    stream = await connect(address, origin.port)
            except OSError as error:
                failures.append(error)
            else:
                return await self._start_tls(stream, origin)
        raise failures[0]

    async def _addresses(self, origin: ServerAddress) -> list[str]:
        if origin.host == USERS_MACHINE:
            return ["127.0.0.1", "::1"]
        return [origin.host] if as_address(origin.host) else await resolve(origin.host)

    async def _start_tls(self, stream: Stream, origin: ServerAddress) -> Stream:
        if origin.scheme != "https":
            return stream
        try:
            context = await asyncio.to_thread(tls_context, self._variables)
            tls = TlsStream(stream, context, origin.host)
            await tls.handshake()
        except BaseException:
            stream.close()
            raise
        return tls


async def _tunnel(stream: Stream, origin: ServerAddress, login: Headers) -> Stream:
    """Ask the upstream proxy at the end of `stream` for a tunnel to `origin`."""
    proxy = ServerPeer(stream, "the upstream proxy")
    target = origin.host_and_port.encode()
    try:
        request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *login])
        await proxy.send(request, h11.EndOfMessage())
        status = (await proxy.response()).status_code
        if not 200 <= status < 300:
            raise Failed(f"the upstream proxy answered {status} for {origin.host_and_port}")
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
