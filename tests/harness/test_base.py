"""A third party's harness and sandbox, registered by entry point."""

ENTRY_POINTS = """
[pytest_reeval.harnesses]
parrot = acme_reeval:Parrot

[pytest_reeval.sandboxes]
acme-box = acme_reeval:AcmeBox
"""

PACKAGE = """
from pathlib import Path
from typing import Literal

from pytest_reeval.harness.base import Harness, Reply
from pytest_reeval.sandbox.fake import FakeSandbox


class AcmeBox(FakeSandbox):
    kind: Literal["acme-box"] = "acme-box"
    log: str

    async def launch(self, image, *, network):
        Path(self.log).write_text("launched")
        return await super().launch(image, network=network)


class Parrot(Harness):
    kind: Literal["parrot"] = "parrot"
    times: int = 1
    real = False

    async def start(self, ready, *, n, trace):
        return ParrotSession(ready.sandbox, self.times)


class ParrotSession:
    version = "1.0"

    def __init__(self, sandbox, times):
        self.sandbox, self.times = sandbox, times

    async def send(self, prompt, transcript):
        await self.sandbox.write({"heard.txt": prompt.encode()})
        return Reply(text=prompt * self.times)
"""


def test_an_installed_packages_kinds_work_in_a_config(project, monkeypatch):
    info = "site/acme_reeval-1.0.dist-info"
    project.write(f"{info}/METADATA", "Metadata-Version: 2.1\nName: acme-reeval\nVersion: 1.0\n")
    project.write(f"{info}/entry_points.txt", ENTRY_POINTS)
    project.write("site/acme_reeval.py", PACKAGE)
    project.config("{harness: {kind: parrot, times: 2}, sandbox: {kind: acme-box, log: box.log}}")
    project.evals("""
        async def test_e(c):
            assert (await c.send("ho")).text == "hoho"
            assert await c.has_file("heard.txt", "ho")
    """)

    without = project.run()
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site"))
    installed = project.run()

    assert (without.code, "unknown kind" in without.out) == (2, True)
    assert (installed.code, installed.attempt["cell"]) == (0, "parrot/-/acme-box")
    assert (project.root / "box.log").read_text() == "launched"
