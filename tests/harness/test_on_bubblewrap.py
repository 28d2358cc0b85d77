"""The real Claude Code CLI, installed on this machine, in bubblewrap."""

import os
import shutil
import subprocess

import pytest

from pytest_reeval import claude_code
from pytest_reeval.testing import ScriptedModel

EVALS = """
ready = Environment("ready", setup=["head -c 16 /dev/urandom | od -An -tx1 > ~/made"])
made = set()

@pytest.mark.reeval(environment=ready, runs=2)
async def test_two_turns(c):
    first = await c.send("write it")
    assert first.changed("a.txt") and first.text == "Written."
    second = await c.send("look around")
    assert second.ran("id -un")
    assert await c.read_file("seen") == "reeval\\n"
    made.add(await c.read_file("~/made"))
    assert len(made) == 1 and None not in made, "setup ran once"
"""


@pytest.fixture
def claude_on_path(require, bubblewrap_works, tmp_path_factory, monkeypatch):
    require(shutil.which("npm"), "npm is not installed")
    (layer,) = claude_code("claude-sonnet-4-5").layers()
    prefix = tmp_path_factory.mktemp("npm")
    install = ["npm", "install", "--global", f"--prefix={prefix}", "--no-audit", "--no-fund"]
    done = subprocess.run([*install, f"{layer.package}@{layer.version}"], capture_output=True)
    require(done.returncode == 0, f"npm cannot install Claude Code: {done.stderr[-500:]}")
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    yield
    shutil.rmtree(prefix)


def test_an_eval_from_its_config_to_its_record(claude_on_path, project):
    look = f"{{ id -un; cat {project.root}/.env; env | grep sk-real; }} > seen; true"
    turns = [[{"write": {"a.txt": "a"}}, {"reply": "Written."}], [{"exec": look}]]
    with ScriptedModel(turns, key="sk-real-4417-4417") as model:
        project.write(".env", "ANTHROPIC_API_KEY=sk-real-4417-4417")
        project.config(f"""
            sandbox: {{kind: bubblewrap}}
            harness: {{kind: claude-code, model: claude-sonnet-4-5, base_url: "{model.url}"}}
        """)
        project.evals(EVALS)
        result = project.run()
    assert (result.code, result.outcomes["passed"]) == (0, 2), result.out
    assert "(Claude Code)" in result.attempts[0]["image"]
