"""A made-up internet on loopback. No test here looks a name up or connects anywhere else."""

import asyncio
import errno
import json
import socket
import ssl
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass

import h11
import httpx
import pytest

from pytest_reeval.egress.authority import CertificateAuthority
from pytest_reeval.egress.proxy import EgressProxy
from pytest_reeval.models.meter import Meter
from pytest_reeval.network import connector
from pytest_reeval.spec.egress import Egress

PUBLIC_NETWORK = "93.184.216"


@dataclass
class Exchange:
    """One request to a test's server, and the means to answer it."""

    method: str
    target: str
    headers: dict
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    http: h11.Connection

    async def send(self, event):
        self.writer.write(self.http.send(event))
        await self.writer.drain()

    async def begin(self, status=200, headers=None):
        await self.send(h11.Response(status_code=status, headers=[*(headers or {}).items()]))

    async def write(self, data):
        await self.send(h11.Data(data))

    async def end(self):
        await self.send(h11.EndOfMessage())

    async def reply(self, body=b"", status=200, headers=None):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        await self.begin(status, {"Content-Length": str(len(body)), **(headers or {})})
        await self.write(b"" if self.method == "HEAD" else body)
        await self.end()


async def echo(exchange):
    shown = {"target": exchange.target, "headers": exchange.headers, "size": len(exchange.body)}
    await exchange.reply(shown | {"usage": {}})


class Server:
    def __init__(self, answer):
        self.answer = answer
        self.seen = []
        self.connections = 0

    async def serve(self, reader, writer):
        self.connections += 1
        http = h11.Connection(h11.SERVER)

        async def receive():
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await reader.read(2**18))
            return event

        while isinstance(request := await receive(), h11.Request):
            body = bytearray()
            while isinstance(event := await receive(), h11.Data):
                body += event.data
            headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
            method, target = request.method.decode(), request.target.decode()
            self.seen.append(Exchange(method, target, headers, bytes(body), reader, writer, http))
            await self.answer(self.seen[-1])
            if (http.our_state, http.their_state) != (h11.DONE, h11.DONE):
                break
            http.start_next_cycle()


class Internet:
    def __init__(self, stack, bundle):
        self._stack = stack
        self._ports = {}
        self.authority = CertificateAuthority(b"the tests' own")
        self.bundle = bundle
        bundle.write_bytes(self.authority.pem)
        self.names = {}
        self.lookups = []
        self.dialled = []

    async def resolve(self, host):
        self.lookups.append(host)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return self.names[host]

    async def connect(self, address, port, really=connector.connect):
        self.dialled.append((address, port))
        if (address, port) not in self._ports:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")
        return await really("127.0.0.1", self._ports[address, port])

    async def listen(self, handler, context=None):
        """Start a TCP server on loopback, and return its port."""
        tasks = []

        async def handle(reader, writer):
            tasks.append(asyncio.current_task())
            with (
                closing(writer),
                suppress(OSError, h11.RemoteProtocolError, asyncio.CancelledError),
            ):
                await handler(reader, writer)

        async def stop():
            server.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks)

        server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=context, backlog=512)
        self._stack.push_async_callback(stop)
        return self.adopt(server.sockets[0].getsockname()[1])

    def adopt(self, port):
        """Let the egress proxy reach a loopback server that the test has started."""
        self._ports["127.0.0.1", port] = port
        return port

    def place(self, port, url, address=None):
        """Make a server of this test's answer for the host and port of `url`."""
        origin = connector.ServerAddress.parse(url)
        address = address or f"{PUBLIC_NETWORK}.{len(self.names) + 1}"
        self.names.setdefault(origin.host, [address])
        self._ports[self.names[origin.host][0], origin.port] = port

    async def serve(self, answer=echo, at=None, address=None):
        """Start an HTTP server, on loopback alone or also `at` a made-up URL."""
        server = Server(answer)
        is_tls = at and at.startswith("https")
        context = self.authority.context_for(httpx.URL(at).host) if is_tls else None
        server.port = await self.listen(server.serve, context)
        server.url = at or f"http://127.0.0.1:{server.port}"
        if at:
            self.place(server.port, at, address)
        return server


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def internet(stack, monkeypatch, tmp_path):
    internet = Internet(stack, tmp_path / "test ca.pem")
    monkeypatch.setattr(connector, "resolve", internet.resolve)
    monkeypatch.setattr(connector, "connect", internet.connect)
    return internet


@pytest.fixture
async def start_proxy(internet, stack):
    """Start an egress proxy on loopback, with a few conveniences added to it."""

    async def start(policy="proxy", *, routes=(), variables=None, budget=None, **options):
        traced, meter = [], Meter(budget)
        proxy = EgressProxy(
            policy=Egress.model_validate(policy),
            routes=routes,
            variables={"SSL_CERT_FILE": str(internet.bundle), **(variables or {})},
            meter=meter,
            trace=lambda phase, message, raw=None: traced.append(message),
            **options,
        )
        proxy.meter, proxy.traced = meter, traced
        proxy.port = await internet.listen(proxy.serve)
        stack.push_async_callback(proxy.close)

        def trusting():
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.verify_flags |= ssl.VERIFY_X509_STRICT
            context.load_verify_locations(
                cadata=(internet.authority.pem + (proxy.ca_certificate() or b"")).decode()
            )
            return context

        def client(proxy=f"http://127.0.0.1:{proxy.port}", verify=None, **options):
            client = httpx.AsyncClient(
                proxy=proxy, verify=verify or trusting(), trust_env=False, timeout=60, **options
            )
            stack.push_async_callback(client.aclose)
            return client

        async def dial():
            reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
            stack.callback(writer.close)
            return reader, writer

        async def ask(request):
            """Send raw bytes, and return all that comes back until the egress proxy ends."""
            reader, writer = await dial()
            writer.write(request)
            async with asyncio.timeout(60):
                answer = await reader.read()
            writer.close()
            return answer

        proxy.trusting, proxy.client, proxy.dial, proxy.ask = trusting, client, dial, ask
        return proxy

    return start
