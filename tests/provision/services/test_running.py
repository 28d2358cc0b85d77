"""Services on a real engine."""

import subprocess
import sys
import time

import pytest

from pytest_reeval import docker, podman, secret, service
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import cleanup

from ...sandbox.docker.test_podman import service as podman_service  # noqa: F401
from ...support import WAIT_SECONDS

IMAGE = "reeval-test-plain"

STORE = """
import http.server, os, pathlib, sys

class Store(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/crash":
            os._exit(3)
        if self.path != "/":
            kept.append(self.path[1:])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(kept).encode())

kept = sys.argv[1:]
print("key", os.environ.get("API_KEY"), flush=True)
http.server.HTTPServer(("", 8000), Store).serve_forever()
"""


def store(*kept, **fields):
    return service(IMAGE, command=["python3", "-c", STORE, *kept], ready=8000, **fields)


SHOP = f"""
    services:
      first:
        image: {IMAGE}
        command: python3 /store.py first
        volumes: ["./store.py:/store.py"]
        expose: [8000]
        networks: {{default: {{aliases: [one]}}}}
      second:
        image: {IMAGE}
        command: sh -c 'python3 /store.py second $$(cat /shared/* /run/secrets/word)'
        volumes: ["./store.py:/store.py", "shared:/shared"]
        secrets: [word]
        ports: ["8001:8000"]
        healthcheck:
          test: curl -sf first:8000/from-second && curl -s -x $$ALL -o /denied example.invalid
          interval: 1h
        environment: {{ALL: "sandbox.reeval.internal:43128"}}
        depends_on: {{job: {{condition: service_completed_successfully}}}}
      job:
        build: {{context: job, target: wanted, args: {{WORD: from-job}}}}
        user: nobody
        command: >
          sh -c 'curl -sf one:8000/$$(cat /built) &&
          touch /mounted/x && ls /mounted >/shared/list'
        volumes: ["shared:/shared", "./mounted:/mounted"]
        depends_on: [first]
    volumes: {{shared: {{}}}}
    secrets: {{word: {{environment: WORD}}}}
"""
FILES = {
    "store.py": STORE,
    "mounted/copied": "",
    "job/Dockerfile": f"""
FROM {IMAGE} AS wanted
ARG WORD
RUN echo $WORD >/built && install -d -m 777 /shared
FROM {IMAGE}
""",
}


@pytest.fixture(params=["docker", "podman"])
def engine(request, in_docker):
    if request.param == "docker":
        return in_docker
    return podman(host=request.getfixturevalue("podman_service"), image=IMAGE)


async def test_a_compose_file_runs(open_sandbox, engine, compose_file, sh):
    file = compose_file(SHOP, FILES, env={"WORD": "ahoy"})
    ready = await open_sandbox(services=file, sandbox=engine, egress="deny-all")

    assert await sh(ready, "curl -s first:8000") == "first from-job from-second"
    assert await sh(ready, "curl -s second:8000") == "second copied x ahoy"
    assert await sh(ready, "curl -s localhost:8001") == "second copied x ahoy"
    assert ready.proxy.blocked == {"example.invalid"}
    containers = ready.sandbox.instance.services
    for name in ("first", "second"):
        # There is no default route, and so no way out but the proxy.
        _, routes = await containers.exec(name, ["cut", "-f2", "/proc/net/route"])
        assert routes.split() == ["Destination", "00D5FE0A"]
    await ready.close()
    prefix = {"name": ready.sandbox.instance._name}
    assert not engine.client().containers(all=True, filters=prefix)
    assert not engine.client().volumes(filters=prefix)["Volumes"]


async def test_setup_is_shared_until_it_writes_to_a_service(open_sandbox, in_docker, sh, snapshots):
    steps = ["curl -s example.invalid; date +%N >stamp", "curl -s db:8000/seeded"]
    fields = {"services": {"db": store()}, "setup": steps, "egress": "deny-all"}
    first = await open_sandbox(sandbox=in_docker, **fields)
    assert await sh(first, "curl -s db:8000/mine") == "seeded mine"

    second = await first.another()
    try:
        assert await sh(second, "curl -s db:8000") == "seeded"
        assert await sh(second, "cat stamp") == await sh(first, "cat stamp")
        assert len(snapshots) == 1
    finally:
        await second.close()


async def test_a_service_does_not_take_the_sandbox_for_its_own_machine(open_sandbox, engine, sh):
    ready = await open_sandbox(services={"db": store()}, sandbox=engine)
    await sh(ready, "curl -s db:8000/by-name")

    (line,) = (await ready.services.logs())["db"].splitlines()[1:]
    assert line.startswith("10.254.213.1 ")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (
            {"command": "sh -c 'echo bad config; exit 4'", "ready": 80},
            "exited 4 before it was ready",
        ),
        (
            {"command": "sh -c 'echo bad config; sleep 99'", "ready": 80, "timeout": 5},
            "was not ready within 5s, as nothing listens on port 80",
        ),
    ],
)
async def test_one_that_does_not_start_fails_with_its_log(open_sandbox, in_docker, fields, problem):
    log = []
    with pytest.raises(ReevalError, match=f"(?s)the service db {problem}.*bad config") as raised:
        await open_sandbox(services={"db": service(IMAGE, **fields)}, sandbox=in_docker, log=log)

    assert raised.value.code is Code.SERVICE_FAILED
    assert "bad config" in "".join(log)


async def test_a_restart_policy_holds_until_it_is_ready(open_sandbox, in_docker, compose_file, sh):
    text = f"""
        services:
          db:
            image: {IMAGE}
            command: sh -c 'mkdir /tried || exec python3 /store.py again; exit 1'
            volumes: ["./store.py:/store.py"]
            expose: [8000]
            restart: on-failure
    """
    ready = await open_sandbox(services=compose_file(text, FILES), sandbox=in_docker)

    assert await sh(ready, "curl -s db:8000") == "again"


CONFIG = f"""
sandbox: {{kind: docker, image: {IMAGE}}}
harness: {{kind: fake, script: [[{{exec: "curl -s db:8000/$ACTION"}}]]}}
"""
EVALS = f"""
db = service({IMAGE!r}, command=["python3", "-c", {STORE!r}], ready=8000,
             env={{"API_KEY": secret(expose=True, optional=True)}})
base = Environment("base", services={{"db": db}})

@pytest.mark.reeval(environment=base, env={{"ACTION": "written"}})
async def test_writes(c):
    await c.send("Go.")
    assert (await c.exec("curl -s db:8000")).stdout == "written"

@pytest.mark.reeval(environment=base, env={{"ACTION": "crash"}})
async def test_crashes(c):
    await c.send("Go.")
    assert await c.exec("sleep 1; curl -s db:8000")
"""


def test_blame_logs_and_a_regrade(project, docker_engine, monkeypatch):
    monkeypatch.setenv("API_KEY", "sk-9fQ2xLm7Zr4Tb8Vn1Kd6")
    project.config(CONFIG)
    project.evals(EVALS)

    result = project.run()

    passed, crashed = result.of("test_writes"), result.of("test_crashes")
    assert passed["outcome"] == "pass"
    log = (project.folder(result, passed) / "services/db.log").read_text()
    assert "GET /written" in log
    assert "key [REDACTED]" in log
    image = docker_engine.inspect_image(IMAGE)["Id"]
    assert result.cells[0]["fingerprint"]["service db"] == image.removeprefix("sha256:")[:12]
    assert (crashed["outcome"], crashed["error"]["code"]) == ("infra_error", "SERVICE_FAILED")
    assert crashed["error"]["doubt"] == "with a service down"

    regraded = project.run("--reeval-regrade=latest", "-k", "test_writes")
    assert regraded.attempt["error"]["code"] == "NOT_RESTORABLE"


def test_nothing_is_left_after_a_kill(project, docker_engine, compose_tool):
    project.config(CONFIG)
    one = f"{{image: {IMAGE}, command: sleep 600, volumes: ['shared:/shared']}}"
    project.write(
        "compose.yaml", f"{{services: {{a: {one}, b: {one}}}, volumes: {{shared: {{}}}}}}"
    )
    project.evals("""
        @pytest.mark.reeval(environment=Environment("e", services=compose("compose.yaml")))
        async def test_waits(c):
            open("began", "w").close()
            await asyncio.sleep(600)
    """)

    with subprocess.Popen([sys.executable, "-m", "pytest"], cwd=project.root) as pytest_process:
        owned = {"label": f"{cleanup.OWNER_LABEL}={cleanup.owner(pytest_process.pid)}"}

        def left():
            volumes = docker_engine.volumes(filters=owned)["Volumes"] or []
            return docker_engine.containers(all=True, filters=owned) + volumes

        while not (project.root / "began").exists():
            assert pytest_process.poll() is None
            time.sleep(0.1)
        made = len(left())
        pytest_process.kill()

    assert made >= 4
    deadline = time.monotonic() + WAIT_SECONDS
    while left() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left()


async def test_a_sandbox_with_no_python_has_services(open_sandbox, docker_engine, sh):
    sandbox = docker(image="reeval-test-busybox")
    services = {"a": store("a"), "b": store("b")}
    ready = await open_sandbox(services=services, sandbox=sandbox, egress="deny-all")

    # This wget ignores NO_PROXY, so the egress proxy has to send its requests back.
    assert await sh(ready, "wget -qO- http://a:8000; wget -qO- http://b:8000") == "ab"


async def test_a_service_with_a_hosts_name_does_not_get_its_secret(
    open_sandbox, in_docker, sh, host
):
    host.variables["API_KEY"] = "sk-9fQ2xLm7Zr4Tb8Vn1Kd6"
    echo = STORE.replace("self.path[1:]", "self.headers['Key'][::-1]")
    ready = await open_sandbox(
        services={"api.example": service(IMAGE, command=["python3", "-c", echo], ready=8000)},
        env={"API_KEY": secret(hosts="api.example")},
        sandbox=in_docker,
        egress="deny-all",
    )

    got = await sh(ready, """curl -s --noproxy '' -H "Key: $API_KEY" api.example:8000/x""")

    assert got[::-1] == ready.agent_env["API_KEY"] != host.variables["API_KEY"]
