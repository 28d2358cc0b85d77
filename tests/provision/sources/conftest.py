import base64
import json
import os
import subprocess
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from pytest_reeval.provision.sources import remote as fetching


@pytest.fixture
def remote(tmp_path, http_server, monkeypatch):
    """Git's own HTTP server over `tmp_path`, which can fail or ask for a token.

    It also serves the objects in `lfs`. One that `is_old` gives out no commit by its SHA.
    """
    monkeypatch.setattr(fetching, "RETRY_DELAYS_SECONDS", (0, 0))
    remote = SimpleNamespace(requests=0, failures=0, token=None, moved_to=None, logins=[])
    remote.lfs, remote.is_old = {}, False

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            remote.requests += 1
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            login = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
            remote.logins.append((self.server.server_port, login))
            if remote.moved_to and self.server.server_port != remote.moved_to:
                place = f"http://127.0.0.1:{remote.moved_to}{self.path}"
                return self.reply(f"Status: 302\r\nLocation: {place}\r\n\r\n".encode())
            if remote.failures:
                remote.failures -= 1
                return self.reply(b"Status: 503\r\n\r\n")
            if remote.token and login.partition(":")[2] != remote.token:
                return self.reply(b'Status: 401\r\nWWW-Authenticate: Basic realm="r"\r\n\r\n')
            if self.path.endswith("/info/lfs/objects/batch"):
                objects = [each | self.action(each["oid"]) for each in json.loads(body)["objects"]]
                head = "Content-Type: application/vnd.git-lfs+json\r\n\r\n"
                return self.reply((head + json.dumps({"objects": objects})).encode())
            if self.path.startswith("/lfs/"):
                return self.reply(b"\r\n" + remote.lfs[self.path.removeprefix("/lfs/")])
            path, _, query = self.path.partition("?")
            env = {
                "PATH": os.environ["PATH"],
                "GIT_PROJECT_ROOT": str(tmp_path),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": "" if remote.is_old else self.headers.get("Git-Protocol", ""),
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "REQUEST_METHOD": self.command,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            ran = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
            return self.reply(ran.stdout)

        def action(self, oid):
            if oid not in remote.lfs:
                return {"error": {"code": 404, "message": "Object does not exist"}}
            return {"actions": {"download": {"href": f"http://{self.headers['Host']}/lfs/{oid}"}}}

        def reply(self, output):
            status = output[8:11] if output.startswith(b"Status") else b"200"
            self.wfile.write(b"HTTP/1.0 %s -\r\n%s" % (status, output))

        do_GET = do_POST = answer

    remote.start = lambda: http_server(Handler).server_port
    remote.url = f"http://127.0.0.1:{remote.start()}/app"
    return remote
