"""The tools that agents use, in a container with no network, against servers on this machine."""

import asyncio
import base64
import email
import io
import json
import os
import subprocess
import tarfile
import zipfile

import pytest
import websockets

from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.sandbox import Sandbox

TOKEN = "the-real-token-0123"
CA_VARIABLES = "SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT NODE_EXTRA_CA_CERTS"


@pytest.fixture(params=["tunnel", "decrypted"])
async def shell(request, docker_engine, host, internet, start_proxy, stack):
    """Runs a command whose $TOKEN is good for site.test: the real one, or else a placeholder."""
    proxy = await start_proxy({"allow": ["site.test"]})
    is_brokered = request.param == "decrypted"
    token = proxy.broker("TOKEN", TOKEN, ["site.test"]) if is_brokered else TOKEN
    backend = Docker()
    image = await backend.prepare([], host)
    sandbox = await Sandbox.start(backend, image, trace=lambda *step, raw=None: None)
    stack.push_async_callback(sandbox.close)
    proxy_url = f"http://127.0.0.1:{await sandbox.listen(proxy.serve)}"
    await sandbox.write({"~/ca.pem": proxy.ca_certificate() or internet.authority.pem})
    env = {"https_proxy": proxy_url, "NODE_USE_ENV_PROXY": "1", "TOKEN": token}
    env |= dict.fromkeys(CA_VARIABLES.split(), f"{sandbox.home}/ca.pem")

    async def shell(command):
        done = await sandbox.exec(command, env=env, timeout=120)
        assert done.exit_code == 0, done.stderr.decode()
        return done.stdout.decode()

    shell.spawn = lambda command: sandbox.spawn(command, env=env)
    yield shell
    assert {line["via"] for line in proxy.requests if line["allowed"]} == {request.param}


def with_the_token(answer):
    async def guarded(exchange):
        scheme, _, proof = exchange.headers.get("authorization", "").partition(" ")
        if TOKEN in (base64.b64decode(proof).decode() if scheme == "Basic" else proof):
            await answer(exchange)
        else:
            await exchange.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="test"'})

    return guarded


async def test_curl_streams_and_is_refused_elsewhere(internet, shell):
    arrived = asyncio.Event()

    async def answer(exchange):
        await exchange.begin()
        await exchange.write(b"%d\n" % len(exchange.body))
        await arrived.wait()
        await exchange.write(b"done\n")
        await exchange.end()

    await internet.serve(with_the_token(answer), "https://site.test")
    curl = await shell.spawn(
        "head -c 3000000 /dev/zero | curl -sSN -u me:$TOKEN -T - https://site.test/"
    )
    assert await curl.stdout.readline() == b"3000000\n"
    arrived.set()
    assert (await curl.stdout.read(), await curl.wait()) == (b"done\n", 0)
    assert await shell("curl -s -w '%{http_connect}' https://other.test/; true") == "403"


async def test_git_pushes_and_clones(internet, shell, tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "repo.git"], check=True)

    async def answer(exchange):
        path, _, query = exchange.target.partition("?")
        cgi = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(tmp_path),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "me",
            "REQUEST_METHOD": exchange.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": exchange.headers.get("content-type", ""),
        }
        output = subprocess.check_output(["git", "http-backend"], input=exchange.body, env=cgi)
        head, _, body = output.partition(b"\r\n\r\n")
        await exchange.reply(body, headers=dict(email.message_from_bytes(head)))

    await internet.serve(with_the_token(answer), "https://site.test")
    await shell(
        "set -e; url=https://me:$TOKEN@site.test/repo.git; git init -q mine; cd mine;"
        "head -c 3000000 /dev/urandom > data; git add data;"
        "git -c user.name=t -c user.email=t@site.test commit -qm data;"
        "git push $url HEAD:refs/heads/x;"
        "git clone -b x $url ../copy; cmp data ../copy/data"
    )


async def test_pip_installs(internet, shell):
    name, wheel = "ahoy-1.0-py3-none-any.whl", io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("ahoy.py", "print('ahoy')")
        archive.writestr(
            "ahoy-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: ahoy\nVersion: 1.0"
        )
        archive.writestr("ahoy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("ahoy-1.0.dist-info/RECORD", "")
    files = {"/ahoy/": f'<a href="/{name}">{name}</a>'.encode(), f"/{name}": wheel.getvalue()}

    async def answer(exchange):
        await exchange.reply(files[exchange.target], headers={"Content-Type": "text/html"})

    await internet.serve(with_the_token(answer), "https://site.test")
    install = "python3 -m pip install -q --disable-pip-version-check --target . ahoy"
    assert await shell(f"{install} -i https://me:$TOKEN@site.test/ && python3 ahoy.py") == "ahoy\n"


async def test_npm_installs(internet, shell):
    manifest, tarball = {"name": "ahoy", "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {
            "package.json": json.dumps(manifest),
            "index.js": "console.log('ahoy')",
        }.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    version = manifest | {"dist": {"tarball": "https://site.test/ahoy.tgz"}}
    listing = {"name": "ahoy", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    files = {"/ahoy": listing, "/ahoy.tgz": tarball.getvalue()}

    await internet.serve(with_the_token(lambda it: it.reply(files[it.target])), "https://site.test")
    await shell(
        "npm install ahoy --no-audit --no-update-notifier "
        "--registry=https://site.test/ --//site.test/:_authToken=$TOKEN"
    )
    assert await shell("node -r ahoy -e 0") == "ahoy\n"


async def test_nodes_websocket_connects(internet, shell):
    async def answer(socket):
        is_known = socket.request.headers["x-token"] == TOKEN
        await socket.send(f"{await socket.recv()} {is_known}")

    script = """
        const socket = new WebSocket("wss://site.test", {headers: {"x-token": process.env.TOKEN}});
        socket.onopen = () => socket.send("ahoy");
        socket.onmessage = (event) => console.log(event.data);
    """
    context = internet.authority.context_for("site.test")
    async with websockets.serve(answer, "127.0.0.1", 0, ssl=context) as server:
        internet.place(server.sockets[0].getsockname()[1], "https://site.test")
        assert await shell(["node", "-e", script]) == "ahoy True\n"
