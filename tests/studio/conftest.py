"""A project with real runs, the studio serving it, and a browser whose console must stay empty."""

import importlib.util
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from pytest_reeval.history.archive import Archive
from pytest_reeval.studio import paths
from pytest_reeval.studio.server import StudioServer

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"

EVALS = f"""
import os
import pytest
from pytest_reeval import *

MARKUP = {MARKUP!r}
IS_SECOND = os.environ["RUN"] == "2"
STEPS = [{{"exec": "echo looked around"}}, {{"exec": "echo no such tool; exit 3"}}]
greeter = fake_harness(
    script=[STEPS],
    files={{"greet.txt": "Hello\\n"}},
    with_skill={{"files": {{"greet.txt": "Ahoy\\n"}}}},
)
house = Layer("house", skills=[skill.inline("house", description="Greets.", content="Say Ahoy.")])


@pytest.mark.reeval(harness=greeter, runs=2)
@pytest.mark.compare(baseline=Environment("plain"), variants=[house])
async def test_greets(c):
    await c.send("Write a greeting.")
    c.observe("words", 1)
    assert await c.exec("cat greet.txt"), "can be read"
    assert await c.has_file("greet.txt", "Ahoy"), "uses the house greeting"


@pytest.mark.reeval(
    harness=fake_harness(text="Vague." if IS_SECOND else "Clear."),
    judge={{"model": fake_judge(0.25 if IS_SECOND else 0.9)}},
)
async def test_explains(c):
    await c.send("Explain it.")
    assert await c.judge("Is it clear?"), "is clear"


@pytest.mark.reeval(harness=fake_harness(files={{"<b>é x.html": MARKUP}}, text=MARKUP + "\\u202e"))
@pytest.mark.parametrize("case", ["one", "<i>two"])
async def test_markup(c, case):
    await c.send(MARKUP)
    assert await c.exec(f"echo '{{MARKUP}}'"), MARKUP


@pytest.mark.reeval(environment=Environment("broken", setup=["echo the seed is locked; exit 1"]))
async def test_setup(c):
    assert await c.send("Anything.")


@pytest.mark.reeval(todo=True)
async def test_later(c):
    pass
"""


@dataclass
class Project:
    root: Path

    def __post_init__(self):
        with Archive(self.root, self.root / "history") as archive:
            self.first, self.last = archive.open("latest~1"), archive.open()

    def attempt(self, name, cell=""):
        """Of the last run: the folder of its pages, and that of its files."""
        for case in self.last.run.evals:
            for each in case.attempts:
                if name in case.id and cell in each.cell:
                    return paths.attempt(self.last.id, case, each), self.last.folder / each.folder
        raise LookupError(name)


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def _ran(tmp_path_factory):
    root = tmp_path_factory.mktemp("studio")
    (root / "reeval.yaml").write_text("sandbox: {kind: fake}\nharness: {kind: fake}\n")
    (root / "test_e.py").write_text(EVALS, encoding="utf-8")
    for number in "12":
        ran = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"],
            cwd=root,
            env={"PATH": os.environ["PATH"], "HOME": str(root), "RUN": number},
            capture_output=True,
            text=True,
        )
        assert "1 infra error" in ran.stdout, ran.stdout + ran.stderr
    return root


@pytest.fixture
def shop(_ran, tmp_path, monkeypatch):
    """A copy of the project, which a test may damage."""
    root = shutil.copytree(_ran, tmp_path / "my projé")
    monkeypatch.chdir(root)
    return Project(root)


@pytest.fixture
def server(shop):
    with StudioServer(shop.root, shop.root / "history") as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.top = f"http://127.0.0.1:{server.port}/"
        yield server
        server.shutdown()


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.top, trust_env=False, verify=False, timeout=60) as client:
        client.get(server.url)
        yield client


# Playwright keeps an event loop running in this thread, which later async tests must not meet.
@pytest.fixture(scope="module")
def _browser(require):
    require(importlib.util.find_spec("playwright"), "Playwright is not installed")
    require(shutil.which("chromium"), "chromium is not on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(_browser, server):
    """A page at the list of runs. A console message or a request elsewhere fails the test."""
    with _browser.new_context() as context:
        page, own = context.new_page(), (server.top, "file:")
        page.complaints = complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda asked: asked.url.startswith(own) or complaints.append(asked.url))
        page.goto(server.url)
        yield page
        assert complaints == []


@pytest.fixture
def expect(page):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def visit(page, server):
    return lambda path: page.goto(server.top + path)
