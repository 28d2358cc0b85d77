import asyncio
import base64

import pytest

from pytest_reeval.egress.policy import PolicyConnector, reason_to_refuse
from pytest_reeval.network.connector import ServerAddress, resolve
from pytest_reeval.network.peers import Failed, Refused
from pytest_reeval.spec.egress import Egress


def connector(policy="proxy", **variables):
    return PolicyConnector(Egress.model_validate(policy), variables)


LOOPBACK = "localhost app.localhost 127.0.0.1 0.0.0.0 [::1]"
ODD = "127.1 2130706433 0x7f000001 0177.0.0.1 127.0.0.01 1.2.3.4.5 a..test a%00.test"


@pytest.mark.parametrize("host", [*LOOPBACK.split(), *ODD.split()])
def test_loopback_and_odd_spellings_are_refused_by_name(host):
    with pytest.raises(Refused):
        connector("allow-all").check(ServerAddress.parse(f"http://{host}/"))


@pytest.mark.parametrize(
    ("policy", "address"),
    [
        ({"allow": ["db.corp.test"]}, "127.0.0.1"),
        ({"allow": ["db.corp.test"]}, "169.254.169.254"),
        ({"allow": ["db.corp.test"]}, "::ffff:10.0.0.1"),
        ({"allow": ["*.corp.test"]}, "10.0.0.1"),
        ("proxy", "10.0.0.1"),
    ],
)
@pytest.mark.parametrize("variables", [{}, {"http_proxy": "proxy.test:3128"}])
async def test_the_resolved_address_is_checked(internet, policy, address, variables):
    internet.names["db.corp.test"] = [address]
    with pytest.raises(Refused):
        await connector(policy, **variables).open(ServerAddress.parse("http://db.corp.test"))
    assert internet.dialled == []


async def test_the_systems_resolver_gives_each_address_once():
    assert await resolve("127.0.0.1") == ["127.0.0.1"]


async def test_a_private_host_that_is_listed_by_name_is_reached(internet, start_proxy):
    await internet.serve(at="http://db.corp.test", address="10.0.0.1")
    proxy = await start_proxy({"allow": ["db.corp.test"]})
    assert (await proxy.client().get("http://db.corp.test/")).is_success


async def test_only_checked_addresses_are_tried_after_one_look_up(internet):
    internet.names["site.test"] = ["2606:4700::1", "127.0.0.1", "93.184.216.34"]
    with pytest.raises(Failed, match="connection refused"):
        await connector().open(ServerAddress.parse("http://site.test"))
    assert internet.dialled == [("93.184.216.34", 80), ("2606:4700::1", 80)]
    assert internet.lookups == ["site.test"]


@pytest.mark.parametrize(("name", "has_bundle"), [("site.test", False), ("other.test", True)])
async def test_a_servers_certificate_and_name_are_verified(internet, name, has_bundle):
    internet.place((await internet.serve(at="https://site.test")).port, f"https://{name}")
    variables = {"SSL_CERT_FILE": str(internet.bundle)} if has_bundle else {}
    with pytest.raises(Failed, match=r"not trusted .* set SSL_CERT_FILE"):
        await connector(**variables).open(ServerAddress.parse(f"https://{name}"))


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("brokered", [False, True])
async def test_the_upstream_proxy_is_used(internet, start_proxy, scheme, brokered):
    site = await internet.serve(at="https://site.test")
    del internet.names["site.test"]

    async def carry(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()

    async def answer(exchange):
        if exchange.method != "CONNECT":
            await exchange.reply(b"from the proxy")
            return
        reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
        await exchange.begin()
        await asyncio.gather(carry(exchange.reader, writer), carry(reader, exchange.writer))

    upstream = await internet.serve(answer, f"{scheme}://proxy.test:3128", "10.0.0.9")
    url = f"{scheme}://me:p%40ss@proxy.test:3128"
    proxy = await start_proxy(variables={"HTTP_PROXY": url, "https_proxy": url})
    if brokered:
        proxy.broker("KEY", "real-value", ["site.test"])
    assert (await proxy.client().get("http://site.test/a")).text == "from the proxy"
    assert (await proxy.client().get("https://site.test/b")).json()["target"] == "/b"

    assert [seen.target for seen in upstream.seen] == ["http://site.test/a", "site.test:443"]
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert {seen.headers["proxy-authorization"] for seen in upstream.seen} == {login}
    assert "proxy-authorization" not in site.seen[0].headers


async def test_trouble_with_the_upstream_proxy_is_named_without_its_password(internet):
    await internet.serve(lambda it: it.reply(status=407), "http://proxy.test:3128")
    problems = {
        "http://me:hunter2@proxy.test:3128": "the upstream proxy answered 407",
        "http://me:hunter2@proxy.test:3129": "cannot reach the upstream proxy: connection refused",
        "socks5://me:hunter2@proxy.test:1080": "HTTPS_PROXY must be an http",
    }
    for url, problem in problems.items():
        with pytest.raises(Failed, match=problem) as caught:
            await connector(HTTPS_PROXY=url).open(ServerAddress.parse("https://site.test"))
        assert "hunter2" not in str(caught.value)


NEVER = """
    127.0.0.1 127.8.8.8 0.0.0.0 0.1.2.3 :: ::1 169.254.169.254 169.254.170.2 fe80::1 fe80::1%eth0
    100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 ::ffff:127.0.0.1 ::ffff:8.8.8.8
    ::127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1 224.0.0.1 ff02::1
    255.255.255.255
"""


@pytest.mark.parametrize("address", NEVER.split())
def test_some_addresses_are_refused_even_when_listed(address):
    assert reason_to_refuse(address, listed=True)


@pytest.mark.parametrize(
    "address", ["10.0.0.1", "172.17.0.1", "192.168.1.1", "100.64.0.1", "fd12::1", "fec0::1"]
)
def test_a_private_address_must_be_listed(address):
    assert "private" in reason_to_refuse(address, listed=False)
    assert reason_to_refuse(address, listed=True) is None


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111"])
def test_a_public_address_is_fine(address):
    assert reason_to_refuse(address, listed=False) is None
