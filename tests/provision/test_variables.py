import ssl
import subprocess
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from pytest_reeval import ReevalError, mcp, secret
from pytest_reeval.common.errors import Code

VALUE = "the-real-value-0123456789"


@pytest.fixture
def api(host, http_server, tmp_path):
    """An HTTPS server on this machine, with a certificate that only the host was told of."""
    pem = tmp_path / "company.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
    names = "subjectAltName=DNS:host.reeval.internal,DNS:localhost,IP:127.0.0.1"
    arguments = [*command.split(), "-addext", names, "-keyout", pem, "-out", pem]
    subprocess.run(arguments, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    address = f"host.reeval.internal:{http_server(Handler, tls).server_port}"
    host.variables.update(SSL_CERT_FILE=str(pem), API_TOKEN=VALUE)
    return SimpleNamespace(address=address, url=f"https://{address}/", seen=seen)


async def test_only_declared_variables_and_the_proxy_reach_a_sandbox(open_sandbox, host, sh):
    host.variables.clear()
    host.variables["OTHER_TOKEN"] = VALUE
    ready = await open_sandbox(env={"MODE": "a b", "OPTIONAL": secret(expose=True, optional=True)})
    proxy = f"http://127.0.0.1:{ready.port}"
    assert ready.agent_env == ready.check_env
    assert ready.agent_env == {
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], proxy),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "localhost,127.0.0.1,::1"),
        "NODE_USE_ENV_PROXY": "1",
        "MODE": "a b",
    }


async def test_an_unset_secret_is_named(open_sandbox):
    with pytest.raises(ReevalError, match=r"UNSET for env.A in environment e is not set") as caught:
        await open_sandbox(env={"A": secret("UNSET", hosts="example.com")})
    assert caught.value.code is Code.SECRET_UNSET


async def test_a_brokered_secret_works_from_a_snapshot_and_is_never_inside(
    open_sandbox, backend, api, sh
):
    call = 'curl -sS -H "$(cat header)" "$URL"'
    fields = {
        "sandbox": backend,
        "env": {"API_TOKEN": secret(hosts=api.address), "URL": api.url},
        "setup": f'echo "Authorization: $API_TOKEN" > header; cp "$SSL_CERT_FILE" ca; {call}',
    }
    await open_sandbox(**fields)
    ready = await open_sandbox(**fields)
    await sh(ready, f"{call} && {call} --cacert ca")
    assert api.seen == [VALUE] * 3
    assert VALUE not in await sh(ready, "env; grep -r '' ~ .")


async def test_a_secret_for_checks_is_of_no_use_to_the_agent(open_sandbox, api, sh):
    call = f'curl -sS -H "Authorization: $(cat leaked)" {api.url}'
    ready = await open_sandbox(
        env={"API_TOKEN": secret(hosts=api.address, to="checks")},
        setup=f'echo "$API_TOKEN" > leaked; {call}',
    )
    await sh(ready, call)
    assert "API_TOKEN" not in ready.agent_env
    assert api.seen == [VALUE, ready.check_env["API_TOKEN"]]


async def test_the_sandbox_trusts_what_the_host_does(open_sandbox, in_docker, api, sh):
    ready = await open_sandbox(sandbox=in_docker, egress={"allow": [api.address]})
    await sh(ready, f"curl -sS {api.url}")
    assert api.seen == [None]
    bundle = await sh(ready, 'cat "$SSL_CERT_FILE"')
    assert bundle.startswith(await sh(ready, "cat /etc/ssl/certs/ca-certificates.crt"))
    assert "PRIVATE" not in bundle


async def test_a_remote_server_is_reachable_and_gets_its_headers(open_sandbox, in_docker, api, sh):
    headers = {
        "Authorization": "Bearer ${API_TOKEN}",
        "X-Team": "${UNSET:-none}",
        "X-Key": secret("UNSET", optional=True),
    }
    ready = await open_sandbox(
        sandbox=in_docker, egress="deny-all", mcp={"docs": mcp.http(api.url, headers=headers)}
    )
    server = ready.installed.servers["docs"]
    sent = server.headers["Authorization"]
    assert (server.transport, server.url) == ("http", api.url)
    assert server.headers == {"Authorization": sent, "X-Team": "none"}
    await sh(ready, f"curl -sS -H 'Authorization: {sent}' {server.url}")
    assert api.seen == [f"Bearer {VALUE}"] != [sent]


async def test_a_stdio_server_has_its_own_variables(open_sandbox, host):
    host.variables["DB_PASSWORD"] = VALUE
    declared = mcp.stdio("node", ["${x}"], env={"DB_PASSWORD": secret(expose=True)})
    ready = await open_sandbox(mcp={"db": declared})
    server = ready.installed.servers["db"]
    assert (server.command, server.args) == ("node", ("${x}",))
    assert server.env == ready.agent_env | {"DB_PASSWORD": VALUE}
    assert "DB_PASSWORD" not in ready.agent_env
