"""A setup step or a seal whose egress policy is not the agent's."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

from pytest_reeval import Environment, ReevalError, Setup
from pytest_reeval.common.errors import Code
from pytest_reeval.provision.content.cache import digest

DAEMON = """
import os, socket, sys, time
port = int(os.environ["HTTP_PROXY"].rpartition(":")[2])
def connect():
    tunnel = socket.create_connection(("127.0.0.1", port))
    tunnel.sendall(f"CONNECT {sys.argv[1]} HTTP/1.1\\r\\nHost: index\\r\\n\\r\\n".encode())
    return tunnel, tunnel.recv(1000).split()[1].decode()
held, first = connect()
if os.fork():
    sys.exit()
while not os.path.exists("go"):
    time.sleep(0.01)
try:
    held.sendall(b"GET /fix HTTP/1.0\\r\\n\\r\\n")
    answer = held.recv(1000)
except OSError:
    answer = b""
with open("new", "w") as seen:
    print(first, answer, connect()[1], file=seen)
os.rename("new", "seen")
"""


@pytest.fixture
def index(http_server):
    """A server whose `host` a sandbox can list. A path that is a number is the reply's status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(int(self.path[1:]) if self.path[1:].isdigit() else 200)
            self.end_headers()

    server = http_server(Handler)
    server.asked, server.host = [], f"host.reeval.internal:{server.server_port}"
    server.policy = {"allow": [server.host]}
    return server


async def test_a_daemon_keeps_neither_its_tunnel_nor_the_policy(open_sandbox, in_docker, index, sh):
    step = Setup(f"python3 daemon.py {index.host} > /dev/null 2>&1", egress=index.policy)
    ready = await open_sandbox(
        sandbox=in_docker, egress="deny-all", files={"daemon.py": DAEMON}, setup=step
    )
    wait = "touch go; timeout 60 sh -c 'until cat seen; do sleep 0.05; done'"
    assert await sh(ready, wait) == "200 b'' 403"
    assert (index.asked, list(ready.proxy.outages())) == ([], [])


async def test_a_policy_ends_with_its_step(open_sandbox, in_docker, index):
    steps = [Setup(f"curl -f {index.host}/a", egress=index.policy), f"curl -f {index.host}/b"]
    with pytest.raises(ReevalError, match=rf"step 2/2 .*\(egress blocked {index.host}\)"):
        await open_sandbox(sandbox=in_docker, egress="deny-all", setup=steps)
    assert index.asked == ["/a"]


async def test_a_failed_step_names_the_host_that_was_down(open_sandbox, in_docker, index):
    step = Setup(f"curl -f {index.host}/503", egress=index.policy)
    with pytest.raises(ReevalError, match=rf"while {index.host} was down \(HTTP 503\)") as caught:
        await open_sandbox(sandbox=in_docker, egress="deny-all", setup=step)
    assert caught.value.code is Code.SETUP_FAILED


@pytest.mark.parametrize(
    ("in_container", "policy", "own", "told"),
    [
        (False, "proxy", "deny-all", "the fake sandbox cannot enforce it"),
        (True, "allow-all", "deny-all", 'Set egress to "proxy"'),
        (True, "deny-all", "allow-all", 'Give the step "proxy"'),
    ],
)
def test_a_policy_that_could_not_hold_is_refused(recipe, in_container, policy, own, told):
    sandbox = {"kind": "docker" if in_container else "fake"}
    with pytest.raises(ReevalError, match=told):
        recipe(sandbox=sandbox, egress=policy, setup=Setup("true", egress=own)).check()


def test_only_a_policy_that_is_set_changes_a_steps_hash():
    fields = {"kind": "setup", "run": "a", "timeout": 300, "cwd": ".", "every_attempt": False}
    assert digest(Environment("e", setup="a").setup) == digest([fields])
    assert digest(Setup("a", egress="proxy")) != digest(fields)


def test_the_record_and_the_blame_keep_each_policy_apart(project, docker_engine, index):
    project.config(f"""
        sandbox: {{kind: docker, image: reeval-test-plain}}
        harness: {{kind: fake}}
        environment:
          name: offline
          egress: deny-all
          setup:
            - run: curl {index.host}/503; curl -f {index.host}/setup
              egress: {{allow: ["{index.host}"]}}
    """)
    project.evals(f"""
        async def test_agent(c):
            await c.send("Go.")
            assert await c.exec("curl -f {index.host}/agent")

        async def test_seal(c):
            await c.send("Go.")
            sealed = await c.seal(keep="src", egress={index.policy})
            assert await sealed.exec("curl -f {index.host}/seal")
            assert not await c.exec("curl -f {index.host}/beside")
            assert not await (await c.seal(keep="src")).exec("curl -f {index.host}/plain")

        async def test_seal_with_its_host_down(c):
            await c.send("Go.")
            sealed = await c.seal(keep="src", egress={index.policy})
            assert await sealed.exec("curl -f {index.host}/502")
    """)

    result = project.run("--reeval-concurrency=1")

    assert index.asked == ["/503", "/setup", "/seal", "/502"]
    agent, seal, down = result.attempts
    assert [each["outcome"] for each in result.attempts] == ["fail", "pass", "infra_error"]
    assert down["error"]["code"] == "HOST_DOWN"
    own = {"policy": "allow", "allowed": [index.host], "contacted": [index.host], "blocked": []}
    refused = {"policy": "deny-all", "allowed": [], "contacted": [], "blocked": [index.host]}
    assert (agent["egress"], agent["setupEgress"], agent["sealEgress"]) == (refused, [own], [])
    assert (seal["egress"], seal["setupEgress"], seal["sealEgress"]) == (refused, [], [own])
    log = (project.folder(result, agent, "debug") / "requests.ndjson").read_text().splitlines()
    assert [json.loads(line)["policy"] for line in log] == ["setup", "setup", "environment"]
