import asyncio
import base64
import gzip
import random
import re
import ssl
import zlib

import httpx
import pytest

from pytest_reeval.common.errors import ReevalError

VALUE = "ghp_real/value+0123"


@pytest.fixture
async def proxy(start_proxy):
    proxy = await start_proxy("deny-all")
    proxy.key = proxy.broker("TOKEN", VALUE, ["api.test"])
    return proxy


async def test_a_placeholder_is_swapped_out_and_back(internet, proxy):
    api = await internet.serve(at="https://api.test")
    client = proxy.client(headers={"Authorization": f"Bearer {proxy.key}"})
    for _ in range(2):
        reply = await client.post(f"https://api.test/a?{proxy.key}", content=proxy.key)
        assert reply.json()["headers"]["authorization"] == f"Bearer {proxy.key}"

    seen = api.seen[0]
    assert re.fullmatch("reeval_secret_[0-9a-f]{32}", proxy.key)
    assert seen.headers["authorization"] == f"Bearer {VALUE}"
    assert (seen.target, seen.body) == (f"/a?{proxy.key}", proxy.key.encode())
    assert api.connections == 1
    line = proxy.requests[0]
    assert (line["url"], line["via"]) == ("https://api.test/a", "decrypted")
    assert line["substituted"] == ["TOKEN"]


async def test_basic_auth_is_swapped_inside_its_encoding(internet, proxy):
    api = await internet.serve(at="https://api.test")
    reply = await proxy.client().get("https://api.test/", auth=("git", proxy.key))
    token = api.seen[0].headers["authorization"].removeprefix("Basic ")
    assert base64.b64decode(token) == f"git:{VALUE}".encode()
    assert reply.json()["headers"]["authorization"] == reply.request.headers["authorization"]


@pytest.mark.parametrize("url", ["http://api.test", "https://other.test", "https://second.test"])
async def test_it_is_swapped_nowhere_else(internet, proxy, url):
    server = await internet.serve(at=url)
    proxy.allow("other.test")
    proxy.broker("SECOND", "another-value", ["second.test"])
    await proxy.client().get(url, headers={"x-key": proxy.key})
    assert server.seen[0].headers["x-key"] == proxy.key
    assert (proxy.requests[0]["via"] == "tunnel") == ("other" in url)


@pytest.mark.parametrize(
    "head",
    [b"GET / HTTP/1.1\r\nHost: other.test", b"GET https://other.test/ HTTP/1.1\r\nHost: api.test"],
)
async def test_a_request_must_be_for_the_connected_host(internet, proxy, head):
    api = await internet.serve(at="https://api.test")
    reader, writer = await proxy.dial()
    writer.write(b"CONNECT api.test:443 HTTP/1.0\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    await writer.start_tls(proxy.trusting(), server_hostname="api.test")
    writer.write(head + b"\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 403")
    assert api.seen == []


async def test_a_server_on_the_users_machine_may_be_plain_http(internet, proxy):
    server = await internet.serve()
    host = f"host.reeval.internal:{server.port}"
    key = proxy.broker("LOCAL", "local-value", [host])
    reply = await proxy.client().get(f"http://{host}/", headers={"x-key": key})
    tunnelled = await proxy.ask(
        f"CONNECT {host} HTTP/1.0\r\n\r\nGET / HTTP/1.0\r\nx-key: {key}\r\n\r\n".encode()
    )
    assert [seen.headers["x-key"] for seen in server.seen] == ["local-value"] * 2
    assert key in reply.text
    assert key.encode() in tunnelled


async def test_what_is_not_tls_is_tunnelled_to_a_brokered_host_as_it_is(internet, proxy):
    server = await internet.serve(at="http://api.test")
    inner = f"GET / HTTP/1.0\r\nx-key: {proxy.key}\r\n\r\n"
    await proxy.ask(f"CONNECT api.test:80 HTTP/1.0\r\n\r\n{inner}".encode())
    assert server.seen[0].headers["x-key"] == proxy.key


async def test_a_secret_for_checks_is_swapped_only_while_one_runs(internet, proxy):
    api = await internet.serve(at="https://api.test")
    key = proxy.broker("ADMIN", "admin-value", ["api.test"], checks_only=True)
    client = proxy.client(headers={"x-key": key})
    await client.get("https://api.test/")
    with proxy.checking():
        with proxy.checking():
            pass
        await client.get("https://api.test/")
    await client.get("https://api.test/")
    assert [seen.headers["x-key"] for seen in api.seen] == [key, "admin-value", key]


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
    ],
)
async def test_an_echo_is_masked_however_it_is_sent(internet, proxy, encoding, encode):
    text = f"a {VALUE} {' ' * 1_000_000} {VALUE}"

    async def answer(exchange):
        await exchange.begin(200, {"Content-Encoding": encoding, "Location": f"/?t={VALUE}"})
        data = encode(text.encode())
        for piece in [*(data[at : at + 3] for at in range(0, 60, 3)), data[60:]]:
            await exchange.write(piece)
        await exchange.end()

    api = await internet.serve(answer, "https://api.test")
    reply = await proxy.client().get("https://api.test/")
    assert reply.text == text.replace(VALUE, proxy.key)
    assert reply.headers["location"] == f"/?t={proxy.key}"
    assert api.seen[0].headers["accept-encoding"] == "identity"


async def test_a_reply_that_cannot_be_read_is_withheld(internet, proxy):
    await internet.serve(
        lambda it: it.reply(gzip.compress(b"x")[:-4], 200, {"Content-Encoding": it.target[1:]}),
        "https://api.test",
    )
    assert (await proxy.client().get("https://api.test/br")).status_code == 502
    with pytest.raises(httpx.RemoteProtocolError):
        await proxy.client().get("https://api.test/gzip")


async def test_large_bodies_and_bare_heads_pass_intact(internet, proxy):
    data = random.Random(0).randbytes(3_000_000)
    api = await internet.serve(lambda it: it.reply(data), "https://api.test")
    client = proxy.client()
    assert (await client.put("https://api.test/", content=data)).content == data
    assert api.seen[0].body == data
    assert (await client.head("https://api.test/")).headers["content-length"] == "3000000"


async def test_a_wildcard_brokers_to_each_host_with_its_own_certificate(internet, proxy):
    key = proxy.broker("WIDE", "wide-value", ["*.wide.test"])
    urls = ["https://a.wide.test", f"https://{'b' * 63}.wide.test"]
    servers = [await internet.serve(at=url) for url in urls]
    await asyncio.gather(*(proxy.client().get(url, headers={"x-key": key}) for url in urls))
    assert [server.seen[0].headers["x-key"] for server in servers] == ["wide-value"] * 2


async def test_a_client_that_does_not_trust_the_proxy_is_recorded(internet, proxy, eventually):
    client = proxy.client(verify=ssl.create_default_context(cafile=internet.bundle))
    with pytest.raises(httpx.ConnectError):
        await client.get("https://api.test/")
    await eventually(lambda: proxy.requests)
    assert "trust the egress proxy's authority" in proxy.requests[0]["reason"]


async def test_proxies_share_placeholders_and_trust_only_by_a_seed(internet, start_proxy):
    await internet.serve(at="https://api.test")
    proxies = [await start_proxy(seed=seed) for seed in ("s", "s", None, None)]
    keys = [proxy.broker("TOKEN", VALUE, ["api.test"]) for proxy in proxies]
    assert [keys.count(key) for key in keys] == [2, 2, 1, 1]
    first = proxies[0].trusting()
    assert (await proxies[1].client(verify=first).get("https://api.test/")).is_success
    with pytest.raises(httpx.ConnectError):
        await proxies[2].client(verify=first).get("https://api.test/")


async def test_a_real_value_in_a_url_stays_out_of_the_log(proxy):
    await proxy.client().get(f"http://other.test/hook/{VALUE}")
    assert proxy.requests[0]["url"] == f"http://other.test/hook/{proxy.key}"
    assert VALUE not in repr(proxy.traced)


@pytest.mark.parametrize("value", ["", "two\nlines", "spaced "])
async def test_a_value_that_cannot_go_in_a_header_is_refused(proxy, value):
    with pytest.raises(ReevalError, match=r"^BAD is empty, or has a line break"):
        proxy.broker("BAD", value, ["api.test"])
