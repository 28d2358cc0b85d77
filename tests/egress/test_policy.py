import asyncio
import base64

import pytest

from pytest_reeval.egress.policy import Network
from pytest_reeval.network.connector import ServerAddress, resolve
from pytest_reeval.network.peers import Failed, Refused
from pytest_reeval.spec.egress import Egress


def network(policy="proxy", **variables):
    return Network(Egress.model_validate(policy), variables)


LOOPBACK = "localhost app.localhost 127.0.0.1 0.0.0.0 [::1]"
ODD = "127.1 2130706433 0x7f000001 0177.0.0.1 127.0.0.01 1.2.3.4.5 a..test a%00.test"


@pytest.mark.parametrize("host", [*LOOPBACK.split(), *ODD.split()])
def test_loopback_and_odd_spellings_are_refused_by_name(host):
    with pytest.raises(Refused):
        network("allow-all").check(ServerAddress.parse(f"http://{host}/"))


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
        await network(policy, **variables).open(ServerAddress.parse("http://db.corp.test"))
    assert internet.dialled == []


async def test_the_systems_resolver_gives_each_address_once():
    assert await resolve("127.0.0.1") == ["127.0.0.1"]


async def test_a_private_host_that_is_listed_by_name_is_reached(internet, start_gateway):
    await internet.serve(at="http://db.corp.test", address="10.0.0.1")
    gateway = await start_gateway({"allow": ["db.corp.test"]})
    assert (await gateway.client().get("http://db.corp.test/")).is_success


async def test_only_checked_addresses_are_tried_after_one_look_up(internet):
    internet.names["site.test"] = ["2606:4700::1", "127.0.0.1", "93.184.216.34"]
    with pytest.raises(Failed, match="connection refused"):
        await network().open(ServerAddress.parse("http://site.test"))
    assert internet.dialled == [("93.184.216.34", 80), ("2606:4700::1", 80)]
    assert internet.lookups == ["site.test"]


@pytest.mark.parametrize(("name", "has_bundle"), [("site.test", False), ("other.test", True)])
async def test_a_servers_certificate_and_name_are_verified(internet, name, has_bundle):
    internet.place((await internet.serve(at="https://site.test")).port, f"https://{name}")
    variables = {"SSL_CERT_FILE": str(internet.bundle)} if has_bundle else {}
    with pytest.raises(Failed, match=r"not trusted .* set SSL_CERT_FILE"):
        await network(**variables).open(ServerAddress.parse(f"https://{name}"))


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("brokered", [False, True])
async def test_the_hosts_proxy_is_used(internet, start_gateway, scheme, brokered):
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

    proxy = await internet.serve(answer, f"{scheme}://proxy.test:3128", "10.0.0.9")
    url = f"{scheme}://me:p%40ss@proxy.test:3128"
    gateway = await start_gateway(variables={"HTTP_PROXY": url, "https_proxy": url})
    if brokered:
        gateway.broker("KEY", "real-value", ["site.test"])
    assert (await gateway.client().get("http://site.test/a")).text == "from the proxy"
    assert (await gateway.client().get("https://site.test/b")).json()["target"] == "/b"

    assert [seen.target for seen in proxy.seen] == ["http://site.test/a", "site.test:443"]
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert {seen.headers["proxy-authorization"] for seen in proxy.seen} == {login}
    assert "proxy-authorization" not in site.seen[0].headers


async def test_trouble_with_the_hosts_proxy_is_named_without_its_password(internet):
    await internet.serve(lambda it: it.reply(status=407), "http://proxy.test:3128")
    problems = {
        "http://me:hunter2@proxy.test:3128": "the host's proxy answered 407",
        "http://me:hunter2@proxy.test:3129": "cannot reach the host's proxy: connection refused",
        "socks5://me:hunter2@proxy.test:1080": "HTTPS_PROXY must be an http",
    }
    for url, problem in problems.items():
        with pytest.raises(Failed, match=problem) as caught:
            await network(HTTPS_PROXY=url).open(ServerAddress.parse("https://site.test"))
        assert "hunter2" not in str(caught.value)
