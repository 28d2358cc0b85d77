"""The server: it keeps the requests, injects faults and speaks HTTP."""

from __future__ import annotations

import json
import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from pytest_reeval.testing.scripted.apis import BY_PATH_ENDING, Api
from pytest_reeval.testing.scripted.exchange import USAGE, Json, Request, Response, Unscripted
from pytest_reeval.testing.scripted.script import Script
from pytest_reeval.testing.scripted.toolbox import example

Steps = Sequence[Mapping[str, Any]]


@dataclass
class _Fault:
    status: int | None
    """None cuts the reply off."""

    after: int
    times: float
    retry_after: float | None = None
    message: str | None = None

    def strikes(self) -> bool:
        self.after -= 1
        return -self.times <= self.after < 0


class ScriptedModel:
    """A model on loopback, for a harness's or a judge's `base_url`. Use it in a `with` block.

    `script` has a list of steps for each turn, and the last repeats. `when` has the steps for
    prompts that contain a phrase, and comes first. `shown` adds to `when` where a request has some
    text, such as a line of the rules. Judges are given `score`. With a `key`, any other is
    rejected. Paths in steps are relative to `workspace`.
    """

    usage = USAGE

    def __init__(
        self,
        script: Sequence[Steps] = (),
        *,
        when: Mapping[str, Steps] | None = None,
        shown: Mapping[str, Mapping[str, Steps]] | None = None,
        score: float | Callable[[Request], float] = 1.0,
        key: str | None = None,
        workspace: str = "/reeval/workspace",
    ) -> None:
        self.requests: list[Request] = []
        self.score = score
        self.key = key
        self._script = Script(script=script, when=when or {})  # type: ignore[arg-type]
        self._informed = {
            text: Script(script=script, when=dict(when or {}, **more))  # type: ignore[arg-type]
            for text, more in (shown or {}).items()
        }
        self._workspace = workspace
        self._fault: _Fault | None = None
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        self._closing.clear()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.server_address[1]}"

    def fail(
        self,
        status: int,
        *,
        times: float = math.inf,
        after: int = 0,
        retry_after: float | None = None,
        message: str | None = None,
    ) -> None:
        """Let `after` more requests through, then answer `times` of them with an HTTP error."""
        self._fault = _Fault(status, after, times, retry_after, message)

    def cut(self, *, times: float = math.inf, after: int = 0) -> None:
        """Let `after` more requests through, then hang up part of the way into `times` replies."""
        self._fault = _Fault(None, after, times)

    def _admit(self, request: Request) -> _Fault | None:
        with self._lock:
            self.requests.append(request)
            if self.key and self.key not in _keys(request):
                return _Fault(401, after=0, times=1)
            return self._fault if self._fault and self._fault.strikes() else None

    def _respond(self, request: Request) -> Response:
        if request.tools:
            informed = (script for text, script in self._informed.items() if text in request.text)
            response = next(informed, self._script).respond(request, self._workspace)
            self._closing.wait(response.delay)
            return response
        if not request.schema:
            return Response(text="Scripted.")
        answer = {name: example(each) for name, each in request.schema["properties"].items()}
        if "score" in answer:
            answer["score"] = self.score(request) if callable(self.score) else self.score
        return Response(text=json.dumps(answer))


def _keys(request: Request) -> set[str]:
    names = ("authorization", "x-api-key", "x-goog-api-key")
    return {request.headers.get(name, "").removeprefix("Bearer ") for name in names}


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512
    model: ScriptedModel


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self._send_json(404, {"error": {"message": f"{self.path} is not scripted"}})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        path = self.path.partition("?")[0]
        if path.endswith(("/count_tokens", ":countTokens")):
            return self._send_json(200, {"input_tokens": USAGE.input, "totalTokens": USAGE.input})
        if path.endswith("/alpha/search"):
            return self._send_json(200, {"output": "Scripted."})
        api = next((api for end, api in BY_PATH_ENDING.items() if path.endswith(end)), None)
        if not api:
            return self.do_GET()
        try:
            request = self._read(api, path, json.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return self._send_json(400, api.error(400, f"the request is malformed: {error!r}"))
        return self._answer(api, request)

    def _read(self, api: Api, path: str, body: Json) -> Request:
        in_path = re.search(r"/models/(.+):", path)
        return Request(
            path=path,
            headers={name.lower(): value for name, value in self.headers.items()},
            body=body,
            model=in_path[1] if in_path else body["model"],
            streamed=bool(body.get("stream")) or path.endswith(":streamGenerateContent"),
            entries=list(api.entries(body)),
            tools=list(api.tools(body)),
            schema=api.schema(body),
        )

    def _answer(self, api: Api, request: Request) -> None:
        fault = self.server.model._admit(request)
        if fault and fault.status:
            refusal = api.error(fault.status, fault.message or f"scripted failure {fault.status}")
            wait = {} if fault.retry_after is None else {"Retry-After": f"{fault.retry_after:g}"}
            return self._send_json(fault.status, refusal, wait)
        try:
            response = self.server.model._respond(request)
        except Unscripted as error:
            return self._send_json(400, api.error(400, str(error)))
        if request.streamed:
            events = [_server_sent(event) for event in api.stream(request, response)]
            return self._send(200, "text/event-stream", events, cut=bool(fault))
        return self._send_json(200, api.whole(request, response), cut=bool(fault))

    def _send_json(
        self, status: int, body: Json, headers: Mapping[str, str] = {}, *, cut: bool = False
    ) -> None:
        self._send(status, "application/json", [json.dumps(body)], headers, cut=cut)

    def _send(
        self,
        status: int,
        content_type: str,
        chunks: list[str],
        headers: Mapping[str, str] = {},
        *,
        cut: bool,
    ) -> None:
        self.send_response(status)
        framing = {"Content-Type": content_type, "Transfer-Encoding": "chunked"}
        for name, value in {**framing, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if cut:
            self.close_connection = True
        sent = [*chunks[:-1], chunks[-1][:20]][:2] if cut else [*chunks, ""]
        self.wfile.write("".join(f"{len(chunk):x}\r\n{chunk}\r\n" for chunk in sent).encode())


def _server_sent(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
