"""A harness in its sandbox, with no eval around it: for testing the harness itself."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pytest_reeval.egress.meter import Meter
from pytest_reeval.harness.base import Harness, Reply, Session
from pytest_reeval.harness.transcript import ToolCall, Transcript
from pytest_reeval.harness.turn import take_turn
from pytest_reeval.provision.recipe import Recipe
from pytest_reeval.provision.site import Site
from pytest_reeval.spec.backend import Backend
from pytest_reeval.spec.egress import Egress
from pytest_reeval.spec.environment import Environment
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS
from pytest_reeval.spec.host import Host

T = TypeVar("T")

REAL_KEY = "key-that-only-the-host-may-know"
"""What the host has in the variable of each of the harness's models."""

ECHO_SERVER = """
import json, sys

def answer(message):
    if message["method"] == "initialize":
        return {"protocolVersion": message["params"]["protocolVersion"],
                "capabilities": {"tools": {}}, "serverInfo": {"name": "demo", "version": "1"}}
    if message["method"] == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        return {"tools": [{"name": "echo", "description": "Echoes.", "inputSchema": schema}]}
    if message["method"] == "tools/call":
        text = message["params"]["arguments"].get("text")
        return {"content": [{"type": "text", "text": f"echo: {text}"}], "isError": not text}

def reply(message):
    result = answer(message)
    outcome = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome})

if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            print(reply(message), flush=True)
"""
"""The Python source of a stdio MCP server. Its tool `echo` fails unless it is given `text`."""

REMOTE_SERVER = """
import queue, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from echo import json, reply

outbox = queue.Queue()

class Handler(BaseHTTPRequestHandler):
    def begin(self, status, kind):
        self.send_response(status if self.headers["X-Team"] == "blue" else 403)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        if self.path != "/sse":
            return self.begin(405, "text/plain")
        self.begin(200, "text/event-stream")
        self.wfile.write(b"event: endpoint\\ndata: /inbox\\n\\n")
        while True:
            self.wfile.write(f"event: message\\ndata: {outbox.get()}\\n\\n".encode())

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/sse":
            return self.begin(405, "text/plain")
        if "id" in message and self.path == "/mcp":
            self.begin(200, "application/json")
            return self.wfile.write(reply(message).encode())
        if "id" in message:
            outbox.put(reply(message))
        self.begin(202, "text/plain")

server = ThreadingHTTPServer(("127.0.0.1", 8123), Handler)
print("listening", flush=True)
server.serve_forever()
"""
"""With `ECHO_SERVER` as echo.py, the same server at /mcp and /sse, for those in team blue."""


@dataclass
class Conversation:
    harness: Harness
    site: Site
    meter: Meter
    session: Session

    transcript: Transcript = field(default_factory=Transcript)
    """The latest turn's."""

    async def send(self, prompt: str) -> Reply:
        self.transcript = Transcript(keep_raw=True)
        return await take_turn(self.session, self.site, self.meter, prompt, self.transcript)

    def calls(self, tool: str) -> list[ToolCall]:
        """The latest turn's calls of a tool, by its canonical name."""
        events = self.transcript.events
        return [event for event in events if isinstance(event, ToolCall) and event.tool == tool]


@asynccontextmanager
async def converse(
    harness: Harness,
    backend: Backend,
    environment: Environment,
    *,
    root: Path,
    n: int = 1,
    variables: Mapping[str, str] = os.environ,
) -> AsyncIterator[Conversation]:
    """An isolated sandbox can reach only the model, unless the environment has its own `egress`."""
    routes = harness.routes(DEFAULT_GATEWAYS)
    keys = {route.key_variable: REAL_KEY for route in routes}
    host = Host(root=root, variables={**variables, **keys}, say=print, once=_once)
    egress = Egress.model_validate("deny-all" if backend.isolated else "proxy")
    recipe = Recipe(
        environment=environment,
        backend=backend,
        layout=harness.layout,
        harness_name=harness.name,
        harness_layers=harness.layers(),
        routes=routes,
        env={},
        egress=environment.egress or egress,
    )
    recipe.check()
    meter = Meter()
    async with AsyncExitStack() as opened:

        async def keep(image: str) -> None:
            opened.push_async_callback(backend.discard, image)

        site = await Site.open(recipe, host, meter=meter, trace=_trace, log=print, keep=keep)
        opened.push_async_callback(site.close)
        yield Conversation(harness, site, meter, await harness.start(site, n=n, trace=_trace))


async def _once(key: str, work: Callable[[], Awaitable[T]]) -> T:
    return await work()


def _trace(phase: str, message: str, *, raw: object = None) -> None:
    """pytest shows what was printed when a test fails."""
    print(phase, message, "" if raw is None else str(raw)[:500])
