import asyncio
import random
import subprocess
import sys

import httpx
import pytest
import websockets

from pytest_reeval.egress import log
from pytest_reeval.egress import proxy as proxy_module

from ..damage import damaged_bytes, in_pieces, rounds


def get(url, extra=""):
    return f"GET {url} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n{extra}\r\n".encode()


def connect(target):
    return f"CONNECT {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode()


async def test_plain_http_is_forwarded_and_recorded(internet, start_proxy):
    site = await internet.serve(at="http://site.test")
    proxy = await start_proxy()
    headers = {"Host": "other.test", "Proxy-Authorization": "x", "Accept-Encoding": "br"}
    reply = await proxy.client().post("http://site.test/a?sig=1", content=b"abc", headers=headers)

    [seen] = site.seen
    assert (seen.target, seen.body, seen.headers["host"]) == ("/a?sig=1", b"abc", "site.test")
    assert seen.headers["accept-encoding"] == "br"
    assert "proxy-authorization" not in seen.headers
    assert reply.headers["content-length"] == str(len(reply.content))
    await proxy.close()
    [line] = proxy.requests
    assert line.pop("at").endswith("Z")
    assert line.pop("ms") >= 0
    assert line == {
        "method": "POST",
        "url": "http://site.test/a",
        "host": "site.test",
        "port": 80,
        "via": "http",
        "allowed": True,
        "reason": None,
        "status": 200,
        "sent": 3,
        "received": len(reply.content),
        "substituted": [],
        "policy": "environment",
    }
    assert (proxy.contacted, proxy.blocked) == ({"site.test"}, set())


async def test_https_is_tunnelled_untouched(internet, start_proxy):
    await internet.serve(at="https://site.test")
    proxy = await start_proxy()
    assert (await proxy.client().get("https://site.test/private")).is_success
    [line] = proxy.requests
    assert (line["method"], line["url"], line["via"]) == ("CONNECT", "site.test:443", "tunnel")
    assert min(line["sent"], line["received"]) > 0
    assert proxy.ca_certificate() is None


async def test_a_tunnel_carries_early_bytes_and_a_half_close(internet, start_proxy):
    async def shout(reader, writer):
        writer.write((await reader.read()).upper())

    internet.place(await internet.listen(shout), "tunnel://site.test:22")
    reader, writer = await (await start_proxy()).dial()
    writer.write(b"CONNECT site.test:22 HTTP/1.0\r\n\r\nearly")
    writer.write_eof()
    assert (await reader.read()).endswith(b"\r\n\r\nEARLY")


async def test_only_the_allowed_one_of_two_servers_answers(internet, start_proxy):
    await internet.serve(at="http://good.test")
    await internet.serve(at="http://bad.test")
    proxy = await start_proxy({"allow": ["good.test"]})
    client = proxy.client()
    assert (await client.get("http://GOOD.test./")).is_success
    refusal = await client.get("http://bad.test/")
    assert refusal.status_code == 403
    assert "egress={'allow': ['bad.test']}" in refusal.text
    with pytest.raises(httpx.ProxyError, match="403"):
        await client.get("https://bad.test/")
    assert internet.lookups == ["good.test"]
    assert (proxy.contacted, proxy.blocked) == ({"good.test"}, {"bad.test"})
    assert [line["allowed"] for line in proxy.requests] == [True, False, False]


async def test_deny_all_leaves_the_automatic_hosts(internet, start_proxy):
    await internet.serve(at="http://mcp.test:8000")
    proxy = await start_proxy("deny-all")
    proxy.allow("MCP.test", 8000)
    assert (await proxy.client().get("http://mcp.test:8000/")).is_success
    assert (await proxy.client().get("http://mcp.test:8001/")).status_code == 403


async def test_the_users_machine_is_reachable_on_a_listed_port_only(internet, start_proxy):
    listed, other = await internet.serve(), await internet.serve()
    proxy = await start_proxy({"allow": [f"host.reeval.internal:{listed.port}"]})
    client = proxy.client()
    assert (await client.get(f"http://host.reeval.internal:{listed.port}/")).is_success
    assert (await client.get(f"http://host.reeval.internal:{other.port}/")).status_code == 403
    assert proxy.blocked == {f"host.reeval.internal:{other.port}"}


async def test_an_unknown_name_is_a_recorded_502(start_proxy):
    proxy = await start_proxy()
    assert (await proxy.client().get("http://nowhere.test/")).status_code == 502
    [line] = proxy.requests
    assert (line["allowed"], line["status"]) == (True, 502)
    assert line["reason"] == "cannot reach nowhere.test: the name does not resolve"
    assert proxy.contacted == proxy.blocked == set()


async def test_connections_are_kept_alive_until_the_server_ends_them(internet, start_proxy):
    first = await internet.serve(at="http://one.test")
    second = await internet.serve(at="http://two.test")
    reader, writer = await (await start_proxy()).dial()

    async def head(host):
        writer.write(f"HEAD http://{host}/ HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")

    for host in ("one.test", "one.test", "two.test"):
        await head(host)
    second.seen[0].writer.close()
    await second.seen[0].writer.wait_closed()
    await asyncio.sleep(0.01)
    await head("two.test")
    assert (len(first.seen), first.connections, second.connections) == (2, 1, 2)


async def test_pipelined_requests_are_answered_in_order(internet, start_proxy):
    await internet.serve(lambda it: it.reply(it.target.encode()), "http://site.test")
    first = b"GET http://site.test/first HTTP/1.1\r\nHost: x\r\n\r\n"
    answers = await (await start_proxy()).ask(first + get("http://site.test/second"))
    assert 0 < answers.index(b"/first") < answers.index(b"/second")


async def test_a_chunked_upload_waits_for_100_and_has_one_framing(internet, start_proxy):
    site = await internet.serve(at="http://site.test")
    reader, writer = await (await start_proxy()).dial()
    framing = "Expect: 100-continue\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n"
    writer.write(get("http://site.test/", framing))
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
    writer.write(b"3\r\nabc\r\n0\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    assert site.seen[0].body == b"abc"
    assert "content-length" not in site.seen[0].headers


async def test_a_refusal_reaches_a_client_that_is_still_sending(start_proxy):
    proxy = await start_proxy("deny-all")
    reply = await proxy.client().post("http://site.test/", content=b"x" * 2**24)
    assert reply.status_code == 403


async def test_a_slow_reader_holds_the_server_back(internet, start_proxy):
    held_back = asyncio.get_running_loop().create_future()

    async def flood(exchange):
        await exchange.begin()
        for megabytes in range(200):
            try:
                await asyncio.wait_for(exchange.write(bytes(2**20)), 0.3)
            except TimeoutError:
                return held_back.set_result(megabytes)
        return held_back.set_result(None)

    await internet.serve(flood, "http://site.test")
    _, writer = await (await start_proxy()).dial()
    writer.write(get("http://site.test/"))
    assert await held_back is not None


@pytest.mark.parametrize("brokered", [False, True])
async def test_websockets_work(internet, start_proxy, brokered):
    async def echo(socket):
        async for message in socket:
            await socket.send(message)

    proxy = await start_proxy()
    key = proxy.broker("KEY", "real-value", ["chat.test" if brokered else "other.test"])
    context = internet.authority.context_for("chat.test")
    async with websockets.serve(echo, "127.0.0.1", 0, ssl=context) as server:
        internet.place(server.sockets[0].getsockname()[1], "https://chat.test")
        async with websockets.connect(
            "wss://chat.test",
            proxy=f"http://127.0.0.1:{proxy.port}",
            ssl=proxy.trusting(),
            additional_headers={"x-key": key},
        ) as socket:
            for message in ("hello", random.Random(0).randbytes(500_000)):
                await socket.send(message)
                assert await socket.recv() == message
            [peer] = server.connections
            assert peer.request.headers["x-key"] == ("real-value" if brokered else key)
    assert proxy.requests[0]["status"] == (101 if brokered else 200)


async def test_a_secret_that_a_websocket_echoes_is_swapped_back(internet, start_proxy):
    long = "." * (256 * 1024 - 4)

    async def echo(socket):
        real = socket.request.headers["x-key"]
        for message in (f"é {real}", [real[:4], real[4:]], real[:4], long + real, ""):
            await socket.send(message)
        await socket.close(reason=real)

    proxy = await start_proxy()
    key = proxy.broker("KEY", "real-value", ["chat.test"])
    context = internet.authority.context_for("chat.test")
    async with websockets.serve(echo, "127.0.0.1", 0, ssl=context) as server:
        internet.place(server.sockets[0].getsockname()[1], "https://chat.test")
        async with websockets.connect(
            "wss://chat.test",
            proxy=f"http://127.0.0.1:{proxy.port}",
            ssl=proxy.trusting(),
            additional_headers={"x-key": key},
        ) as socket:
            assert [each async for each in socket] == [f"é {key}", key, "real", long + key, ""]
            assert socket.close_reason == key


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (connect("site.test"), 400),
        (connect("site.test:99999"), 400),
        (get("http://[bad/"), 400),
        (get("http:///"), 400),
        (get("http://site.test/", "Content-Length: 1\r\nContent-Length: 2\r\n"), 400),
        (get("http://site.test/", f"Cookie: {'x' * 200_000}\r\n"), 431),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_malformed_request_is_told_so(internet, start_proxy, request_, status):
    assert (await (await start_proxy()).ask(request_)).startswith(b"HTTP/1.1 %d" % status)
    assert internet.lookups == []


@pytest.mark.parametrize("reply", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 101 Go\r\n\r\n"])
async def test_a_server_that_speaks_no_http_is_a_502(internet, start_proxy, reply):
    async def answer(exchange):
        exchange.writer.write(reply)

    await internet.serve(answer, "http://site.test")
    assert (await (await start_proxy()).ask(get("http://site.test/"))).startswith(b"HTTP/1.1 502")


async def test_damaged_requests_never_crash_it_nor_reach_another_host(internet, start_proxy):
    await internet.serve(lambda exchange: exchange.reply(status=404), at="http://site.test")
    proxy = await start_proxy({"allow": ["site.test"]})
    proxy.broker("KEY", "real-value", ["site.test"])
    endings = asyncio.Queue()

    async def serve(reader, writer):
        [ending] = await asyncio.gather(proxy.serve(reader, writer), return_exceptions=True)
        endings.put_nowait(ending)

    port = await internet.listen(serve)
    samples = [
        get("http://site.test/a?b", "Upgrade: websocket\r\n"),
        get("https://u@site.test:443/", "Authorization: Basic YTpi\r\n"),
        get("/v1/messages?key=k", "Content-Length: 2\r\n") + b"{}",
        get("http://site.test", "Transfer-Encoding: chunked\r\n") + b"1\r\na\r\n0\r\n\r\n",
        connect("site.test:80") + get("/"),
        connect("site.test:443") + b"\x16\x03\x01\x00\x02ab",
    ]
    for chance in rounds(400):
        request = damaged_bytes(chance.choice(samples), chance)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for piece in in_pieces(request, chance):
            writer.write(piece)
            await asyncio.sleep(0)
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        assert await endings.get() is None, request
        assert not answer or answer.startswith(b"HTTP/1.1 "), request
    assert set(internet.lookups) == {"site.test"}


async def test_connections_are_bounded(internet, start_proxy, monkeypatch):
    monkeypatch.setattr(proxy_module, "MAX_CONNECTIONS", 2)
    await internet.serve(at="http://site.test")
    proxy = await start_proxy()
    for _ in range(2):
        reader, writer = await proxy.dial()
        writer.write(connect("site.test:80"))
        await reader.readuntil(b"\r\n\r\n")
    assert (await proxy.ask(get("http://site.test/"))).startswith(b"HTTP/1.1 503")
    await proxy.close()
    assert await reader.read() == b""


async def test_the_log_is_bounded(start_proxy, monkeypatch):
    monkeypatch.setattr(log, "MAX_LINES", 3)
    monkeypatch.setattr(log, "MAX_HOSTS", 2)
    proxy = await start_proxy("deny-all")
    for number in range(5):
        await proxy.ask(get(f"http://site{number}.test/{'x' * 5000}"))
    assert [len(line["url"]) for line in proxy.requests] == [log.MAX_TEXT_LENGTH] * 3
    assert len(proxy.blocked) == 2


def test_importing_it_loads_nothing_heavy():
    script = "import sys, pytest_reeval.egress.proxy; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"cryptography", "genai_prices", "httpx"}.intersection(loaded)


@pytest.mark.parametrize(
    ("status", "is_down"), [(404, False), (429, True), (500, True), (529, True)]
)
async def test_which_answers_say_that_a_listed_host_is_down(internet, start_proxy, status, is_down):
    await internet.serve(lambda exchange: exchange.reply(status=status), at="http://api.test")
    proxy = await start_proxy({"allow": ["api.test"]})

    await proxy.client().get("http://api.test/")

    assert list(proxy.outages()) == [("api.test:80", f"HTTP {status}")] * is_down
