"""Real clients in a sandbox with no network, against a server on this machine.

They are this machine's own programs, which bubblewrap shows without an image.
"""

import hashlib
import json
import shutil
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from pytest_reeval import secret
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.local.bubblewrap import Bubblewrap
from pytest_reeval.sandbox.local.mounts import SYSTEM_PATH

POM = "<project><modelVersion>4.0.0</modelVersion>{}</project>"
PARENT = "<groupId>t</groupId><artifactId>parent</artifactId><version>1</version>"
PARENT_POM = POM.format(f"{PARENT}<packaging>pom</packaging>")
CRATE = {"name": "ahoy", "vers": "1.0.0", "deps": [], "cksum": "0" * 64, "features": {}}
FILES = {
    "/t/parent/1/parent-1.pom": PARENT_POM,
    "/t/parent/1/parent-1.pom.sha1": hashlib.sha1(PARENT_POM.encode()).hexdigest(),
    "/example.test/ahoy/@v/list": "v1.0.0\n",
    "/example.test/ahoy/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
    "/example.test/ahoy/@v/v1.0.0.mod": "module example.test/ahoy\n",
    "/config.json": '{"dl": "http://example.test"}',
    "/ah/oy/ahoy": json.dumps(CRATE),
    "/./Packages": "Package: ahoy\nVersion: 1.0\nArchitecture: all\n",
    "/ahoy": "ahoy",
}
APT = "-o Dir::State=$PWD -o Dir::Cache=$PWD -o Dir::Etc=$PWD -o Dir::State::status=/dev/null"


def if_installed(program):
    """Skip without a client that takes too long to install for every run of CI."""
    is_missing = not shutil.which(program, path=SYSTEM_PATH)
    return pytest.mark.skipif(is_missing, reason=f"needs {program} in {SYSTEM_PATH}")


@pytest.fixture(params=["http", "tunnel", "decrypted"])
def site(request, host, http_server, tmp_path):
    """A repository of every kind, and the options of an environment that reaches it."""
    tls, asked = None, []
    if request.param != "http":
        pem = tmp_path / "company.pem"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
        names = "subjectAltName=DNS:host.reeval.internal,DNS:localhost,IP:127.0.0.1"
        arguments = [*command.split(), "-addext", names, "-keyout", pem, "-out", pem]
        subprocess.run(arguments, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
        host.variables["SSL_CERT_FILE"] = str(pem)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = FILES.get(self.path, "").encode()
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    address = f"host.reeval.internal:{http_server(Handler, tls).server_port}"
    env = {"URL": f"{'https' if tls else 'http'}://{address}"}
    if request.param == "decrypted":
        host.variables["API_TOKEN"] = "the-real-value-0123456789"
        env["API_TOKEN"] = secret(hosts=address)
    return SimpleNamespace(env=env, egress={"allow": [address]}, asked=asked, via=request.param)


@pytest.fixture
def run(open_sandbox, site, require):
    """Run a client as the agent, and return its output. It must succeed and write no stderr."""

    async def run(program, command, files={}):  # noqa: B006
        require(shutil.which("bwrap"), "needs bubblewrap")
        require(shutil.which(program, path=SYSTEM_PATH), f"needs {program} in {SYSTEM_PATH}")
        files = {name: text.replace("$URL", site.env["URL"]) for name, text in files.items()}
        ready = await open_sandbox(
            sandbox=Bubblewrap(), env=site.env, egress=site.egress, files=files
        )
        done = await ready.sandbox.exec(command, env=ready.agent_env, timeout=240)
        # Debian's Maven resets the terminal's colours.
        noise = done.stderr.decode().replace("\x1b[0m", "")
        assert (done.exit_code, noise) == (0, ""), done.stdout.decode() + noise
        assert (site.via == "decrypted") == any(
            line["via"] == "decrypted" for line in ready.proxy.requests
        )
        return done.stdout.decode().strip()

    return run


async def test_maven_works_with_the_projects_own_settings(run, site):
    mirror = "<mirror><id>m</id><url>$URL</url><mirrorOf>*</mirrorOf></mirror>"
    files = {
        "pom.xml": POM.format(f"<parent>{PARENT}</parent><artifactId>${{own}}</artifactId>"),
        "settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>",
        ".mvn/maven.config": "--settings=settings.xml",
        ".mvn/jvm.config": "-Down=mine",
    }
    command = "MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn -B validate"
    assert "Building mine 1" in await run("mvn", command, files)
    assert site.asked[0] == "/t/parent/1/parent-1.pom"


@if_installed("gradle")
async def test_gradle_resolves_a_dependency(run):
    script = """
        repositories { maven { url = uri("$URL"); allowInsecureProtocol = true } }
        configurations { wanted }
        dependencies { wanted "t:parent:1@pom" }
        println configurations.wanted.singleFile.name
    """
    files = {"build.gradle": script, "gradle.properties": "org.gradle.jvmargs=-Xmx300m"}
    assert "parent-1.pom" in await run("gradle", "gradle --quiet help", files)


async def test_go_lists_a_module(run):
    command = "GOPROXY=$URL GOSUMDB=off go list -m example.test/ahoy@latest"
    assert await run("go", command) == "example.test/ahoy v1.0.0"


@if_installed("cargo")
async def test_cargo_resolves_a_crate(run):
    files = {
        "Cargo.toml": '[package]\nname="a"\nedition="2021"\n[dependencies]\n'
        'ahoy = {version = "1", registry = "own"}',
        ".cargo/config.toml": '[registries.own]\nindex = "sparse+$URL/"',
        "src/lib.rs": "",
    }
    assert "ahoy" in await run("cargo", "cargo -q generate-lockfile && cat Cargo.lock", files)


async def test_apt_reads_a_repository(run):
    command = f"mkdir -p lists/partial; apt-get {APT} update >/dev/null 2>&1; cat lists/*Packages"
    files = {"sources.list": "deb [trusted=yes] $URL/ ./"}
    assert "Package: ahoy" in await run("apt-get", command, files)


FETCH = """
const own = require("http").createServer((_, reply) => reply.end("own")).listen(0, async () => {
  for (const url of [process.env.URL + "/ahoy", `http://127.0.0.1:${own.address().port}`]) {
    console.log(await (await fetch(url)).text());
  }
  console.log(await fetch("https://other.test").then(() => "reached", () => "refused"));
  own.close();
});
"""


async def test_this_machines_node_fetches(run):
    assert await run("node", "node f.cjs", {"f.cjs": FETCH}) == "ahoy\nown\nrefused"


async def test_the_default_images_node_fetches(docker_engine, open_sandbox, site):
    fields = {"env": site.env, "egress": site.egress}
    ready = await open_sandbox(sandbox=Docker(), **fields)
    done = await ready.sandbox.exec(["node", "-e", FETCH], env=ready.agent_env, timeout=240)
    assert (done.stdout, done.stderr) == (b"ahoy\nown\nrefused\n", b"")


async def test_the_options_of_the_image_and_of_the_environment_win(
    docker_engine, open_sandbox, tmp_path, host
):
    (tmp_path / "Dockerfile").write_text(
        "ARG REEVAL_BASE\nFROM $REEVAL_BASE\nENV JAVA_OPTS=-Xmx1g MAVEN_OPTS=-Xmx1g"
    )
    host.variables["API_TOKEN"] = "the-real-value-0123456789"
    store = "-Djavax.net.ssl.trustStore=own"
    ready = await open_sandbox(
        sandbox=Docker(dockerfile=tmp_path / "Dockerfile"),
        env={"MAVEN_OPTS": store, "API_TOKEN": secret(hosts="example.test")},
    )
    *ours, last = ready.agent_env["JAVA_OPTS"].split()
    assert (last, ready.agent_env["MAVEN_OPTS"].split()) == ("-Xmx1g", [*ours, store])
    assert f"-Dhttps.proxyPort={ready.port}" in ours
    assert "trustStore" not in ready.agent_env["MAVEN_DEBUG_OPTS"]
