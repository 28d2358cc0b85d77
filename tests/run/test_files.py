"""A disk that really fills up: a small tmpfs, in a mount namespace of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from pytest_reeval.testing import ScriptedModel

EVAL = """
import os

@pytest.mark.reeval(runs=12)
async def test_e(c):
    await c.send("Go.")
    assert await c.has_file("a.txt")
    print(c.n, file=open("finished", "a"))
    if c.n == 3:
        os.system("cat /dev/zero > .reeval/filler")
"""
SCRIPT = """
mount -t tmpfs -o size=8m none .reeval
{pytest} > first; echo $? >> first
cp -r .reeval/runs stopped; cp finished finished-first; rm .reeval/filler
{pytest} --reeval-resume; cp .reeval/runs/*.json last
"""


@pytest.mark.parametrize("how", ["--reeval-concurrency=4", "-n2"])
def test_no_finished_attempt_is_lost_when_the_disk_fills(project, require, how):
    require(bool(shutil.which("unshare")) and os.geteuid() == 0, "a tmpfs needs root")
    (project.root / ".reeval").mkdir()
    project.evals(EVAL)
    command = shlex.join([sys.executable, "-m", "pytest", "--reeval-allow-unsandboxed", how])
    with ScriptedModel([[{"exec": "echo hi > a.txt"}]]) as model:
        project.config(f"""
            sandbox: {{kind: fake}}
            harness: {{kind: model, model: anthropic/house, base_url: '{model.url}'}}
            prices: {{house: {{input: 0, output: 100}}}}
        """)
        subprocess.run(["unshare", "-m", "sh", "-c", SCRIPT.format(pytest=command)], timeout=200)

    first = (project.root / "first").read_text()
    (stopped,) = (json.loads(path.read_bytes()) for path in project.root.glob("stopped/*.json"))
    finished = (project.root / "finished-first").read_text().split()
    assert ("No space left on device" in first, first.split()[-1]) == (True, "2")
    assert stopped["summary"]["pass"] == len(finished) <= 7
    assert len(list(project.root.glob("stopped/**/diff.patch"))) >= len(finished)
    last = json.loads((project.root / "last").read_bytes())["summary"]
    assert (last["pass"], last["costUsd"]) == (12, pytest.approx(len(model.requests) * 0.002))
