import json
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import pytest

from pytest_reeval.judge.judge import judge
from pytest_reeval.judge.options import JudgeOptions
from pytest_reeval.models.meter import Meter
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS

USAGE = {"input_tokens": 1000, "output_tokens": 100}


@dataclass
class Request:
    path: str
    headers: dict
    body: dict


class Provider(ThreadingTCPServer):
    """A model that gives exactly the replies it is told to, bad ones too. The last repeats."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.replies = []

    def says(self, answer, stop=None):
        """Queue the model's text (or JSON, or a function of the request) in its API's envelope."""

        def reply(request):
            said = answer(request) if callable(answer) else answer
            text = said if isinstance(said, str) else json.dumps(said)
            return 200, {}, json.dumps(envelope(request.path, text, stop)).encode()

        self.replies.append(reply)
        return self

    def sends(self, status, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.replies.append(lambda request: (status, headers or {}, data))
        return self


def envelope(path, text, stop):
    if path.endswith("/messages"):
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "served",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
                {"type": "text", "text": text},
            ],
            "stop_reason": stop or "end_turn",
            "usage": USAGE,
        }
    if path.endswith("/chat/completions"):
        message = {"role": "assistant", "content": text, "refusal": None}
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1,
            "model": "served",
            "choices": [{"index": 0, "message": message, "finish_reason": stop or "stop"}],
            "usage": {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100},
        }
    if path.endswith(":generateContent"):
        content = {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": text}]}
        return {
            "candidates": [{"content": content, "finishReason": stop or "STOP"}],
            "modelVersion": "served",
            "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100},
        }
    answer = {"type": "noul", "noul": json.loads(text)["score"]}
    return {"model": "served", "answers": {"score": answer}, "usage": USAGE}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        self.server.requests.append(request)
        replies = self.server.replies
        status, headers, data = (replies.pop(0) if len(replies) > 1 else replies[0])(request)
        self.send_response(status)
        usual = {"content-type": "application/json", "content-length": str(len(data))}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def host(host):
    return replace(host, variables={})


@pytest.fixture
def meter():
    return Meter()


@pytest.fixture
def traced():
    return []


@pytest.fixture
def grade(provider, host, meter, traced):
    """Call the judge on `provider`. Other keywords are its options."""

    async def grade(
        question="Is it right?", shown=None, *, images=None, route=None, meter=meter, **options
    ):
        options = JudgeOptions(**{"model": "openai/gpt-5", "base_url": provider.url} | options)
        return await judge(
            question,
            {"task": "Add.", "output": "Done."} if shown is None else shown,
            images=images or {},
            options=options,
            route=route or options.route(DEFAULT_GATEWAYS),
            host=host,
            meter=meter,
            trace=lambda phase, message, raw=None: traced.append(message),
        )

    return grade
