import importlib.util
import shutil
import struct
import sys
from http.server import BaseHTTPRequestHandler

import pytest

from pytest_reeval import ReevalError
from pytest_reeval.common.errors import Code
from pytest_reeval.provision.browser.capture import screenshot
from pytest_reeval.provision.serve import serve

SERVER = "python3 -m http.server --bind 127.0.0.1 $PORT"


@pytest.fixture
def browser(require):
    require(importlib.util.find_spec("playwright"), "Playwright is not installed")
    require(shutil.which("chromium"), "chromium is not on the PATH")


@pytest.fixture
def witness(http_server):
    """A server on this machine: its port, and the paths that it was asked for."""

    def witness():
        asked = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append(self.path)
                self.send_error(404)

        return http_server(Handler).server_port, asked

    return witness


def size(png):
    assert png.startswith(b"\x89PNG")
    return struct.unpack(">II", png[16:24])


async def test_viewport_full_page_and_wait(open_sandbox, browser):
    grow = "setTimeout(() => document.body.style.height = '900px', 100)"
    page = f"<!doctype html><body style='margin: 0' onload=\"{grow}\">"
    ready = await open_sandbox(files={"a/index.html": page})
    port = (await serve(ready, SERVER, None)).port
    assert size(await screenshot(ready, port, "/a/")) == (1280, 720)
    options = {"viewport": (300, 200), "full_page": True, "wait": "1s"}
    assert size(await screenshot(ready, port, "/a/", **options)) == (300, 900)


async def test_the_page_reaches_the_sandbox_and_what_egress_allows(
    open_sandbox, in_docker, browser, witness, sh
):
    (allowed, of_allowed), (private, of_private) = witness(), witness()
    urls = [
        "http://127.0.0.1:4000/second",
        f"http://host.reeval.internal:{allowed}/allowed",
        *(f"http://{h}:{private}/" for h in ("host.reeval.internal", "localhost", "127.0.0.1")),
    ]
    ready = await open_sandbox(
        sandbox=in_docker,
        egress={"allow": [f"host.reeval.internal:{allowed}"]},
        files={"index.html": "".join(f"<img src='{url}'>" for url in urls)},
    )
    await serve(ready, f"{SERVER} 2> second.log", 4000)
    await screenshot(ready, (await serve(ready, SERVER, None)).port)
    assert "GET /second" in await sh(ready, "cat second.log")
    assert (of_allowed, of_private) == (["/allowed"], [])
    assert {line["host"] for line in ready.proxy.requests} == {"host.reeval.internal"}


async def test_without_isolation_the_page_reaches_no_other_port_and_no_file(
    open_sandbox, browser, witness, folder
):
    port, asked = witness()
    style = folder("private", {"tall.css": "body { height: 5000px }"}) / "tall.css"
    page = f"<link rel=stylesheet href='{style.as_uri()}'><img src='http://localhost:{port}/'>"
    ready = await open_sandbox(files={"index.html": page})
    png = await screenshot(ready, (await serve(ready, SERVER, None)).port, full_page=True)
    assert (asked, size(png)) == ([], (1280, 720))


FORMS = """
<link rel=search type=application/opensearchdescription+xml href=/search.xml>
<form method=post>
  <input name=name><input name=email type=email><input name=password type=password>
  <input name=address autocomplete=street-address><input name=card autocomplete=cc-number>
  <textarea lang=de autofocus>Ein Satz mit Fehlren</textarea><button>Sign in</button>
</form>
<img src="http://image.test/a.png"><img src="/moved"><iframe src="https://frame.test"></iframe>
<script>
  fetch("https://fetch.test", {method: "PUT"});
  new WebSocket("wss://socket.test");
  new Worker(URL.createObjectURL(new Blob(["fetch('https://worker.test')"])));
</script>
"""
REDIRECTING = """
import os
from http.server import *

class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/moved":
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", "http://moved.test:81/")
        self.end_headers()

ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


async def test_the_browser_asks_only_for_what_the_page_asks_for(open_sandbox, in_docker, browser):
    ready = await open_sandbox(
        sandbox=in_docker, egress="deny-all", files={"index.html": FORMS, "app.py": REDIRECTING}
    )
    await screenshot(ready, (await serve(ready, "python3 app.py", None)).port, wait="3s")
    hosts = {f"{name}.test" for name in ("image", "moved", "frame", "fetch", "socket", "worker")}
    assert {line["host"] for line in ready.proxy.requests} == hosts


async def test_a_page_that_does_not_load_fails_the_eval(open_sandbox, browser):
    ready = await open_sandbox(files={"index.html": "<script>for (;;);</script>"})
    served = await serve(ready, SERVER, None)
    with pytest.raises(AssertionError, match="was not ready within 1s"):
        await screenshot(ready, served.port, timeout=1)
    await served.process.kill()
    with pytest.raises(AssertionError, match=r"the page / on port \d+ did not load"):
        await screenshot(ready, served.port)


async def test_what_is_missing_is_named(open_sandbox, browser, host, monkeypatch, tmp_path):
    ready = await open_sandbox()
    host.variables["PATH"] = str(tmp_path)
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    with pytest.raises(ReevalError, match="playwright install chromium") as caught:
        await screenshot(ready, 3000)
    assert caught.value.code is Code.CAPTURE_FAILED
    monkeypatch.setitem(sys.modules, "playwright.async_api", None)
    with pytest.raises(ReevalError, match="pip install playwright"):
        await screenshot(ready, 3000)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"path": "@example.invalid"}, "must start with /"),
        ({"viewport": (0, 10**6)}, "must be a width and a height"),
        ({"wait": "soon"}, 'must be "load", "idle" or a duration'),
        ({"fullpage": True}, 'Did you mean "full_page"'),
    ],
)
async def test_misuse(open_sandbox, options, told):
    with pytest.raises(ReevalError, match=told) as caught:
        await screenshot(await open_sandbox(), 3000, **options)
    assert caught.value.code is Code.MISUSE
