"""Serves the pages to this machine's user, and keeps other websites in their browser out."""

from __future__ import annotations

import re
import secrets
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path, PurePosixPath
from socketserver import ThreadingTCPServer

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.studio import paths
from pytest_reeval.studio.site import CONTENT_POLICY, content
from pytest_reeval.studio.source import PageSource

_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
"""Any port is accepted, because `ssh -L` may forward the studio to another one."""

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".txt": "text/plain; charset=utf-8",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".png": "image/png",
}
_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache, private",
}


# HTTPServer is not used, because it looks up this machine's name, which can take a long time.
class StudioServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, root: Path, history: Path, port: int = 0) -> None:
        try:
            super().__init__(("127.0.0.1", port), _PageHandler)
        except OSError as error:
            message = f"port {port} cannot be used: {error.strerror}. Pass another with --port."
            raise ReevalError(Code.INVALID_OPTION, message) from None
        self.root, self.history = root, history
        self.port: int = self.socket.getsockname()[1]
        self.token = secrets.token_urlsafe(24)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/?token={self.token}"


class _PageHandler(BaseHTTPRequestHandler):
    server: StudioServer
    timeout = 60

    def handle(self) -> None:
        with suppress(ConnectionError):  # The reader has gone on to another page.
            super().handle()

    def do_GET(self) -> None:
        server, host = self.server, self.headers.get("Host", "")
        target, _, query = self.path.partition("?")
        path = target.lstrip("/\\") or paths.runs()
        # Cookies are shared between the ports of a host, so each server names its own.
        cookie = f"reeval-studio-{server.port}={server.token}"
        origin = self.headers.get("Origin", f"http://{host}")
        if not _LOCAL_HOST.fullmatch(host) or origin != f"http://{host}":
            self._refuse("The studio answers only its own pages, at 127.0.0.1 or localhost.")
        elif _has(query, "&", f"token={server.token}"):
            kept = {"Set-Cookie": f"{cookie}; Path=/; HttpOnly; SameSite=Lax"}
            self._send(HTTPStatus.SEE_OTHER, ".txt", b"", kept | {"Location": f"/{path}"})
        elif not _has(self.headers.get("Cookie", ""), ";", cookie):
            self._refuse("Open the link that `reeval studio` printed: it has the token.")
        else:
            source = PageSource(server.root, server.history, is_served=True)
            with source.archive:
                found = content(source, path)
            suffix = PurePosixPath(path).suffix if found.status is HTTPStatus.OK else ".html"
            self._send(found.status, suffix, found.body, {})

    def log_message(self, *_: object, **__: object) -> None:
        """Log nothing, because a request's line may contain the token."""

    def _refuse(self, why: str) -> None:
        self._send(HTTPStatus.FORBIDDEN, ".txt", f"{why}\n".encode(), {})

    def _send(self, status: HTTPStatus, suffix: str, body: bytes, more: dict[str, str]) -> None:
        self.send_response(status)
        about = {"Content-Type": _TYPES[suffix], "Content-Length": str(len(body))}
        for name, value in (_HEADERS | about | more).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _has(header: str, separator: str, secret: str) -> bool:
    """Return whether one of a header's parts is the secret, comparing in constant time."""
    given = (part.strip().encode() for part in header.split(separator))
    return any(secrets.compare_digest(part, secret.encode()) for part in given)
