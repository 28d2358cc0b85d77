"""Real agents in images that have no Python, git, bash or Node, and little or nothing of glibc."""

import pytest

from pytest_reeval import claude_code, codex, docker
from pytest_reeval.testing import ScriptedModel

# Claude Code's grep, find and rg are its own binary under other names.
SEARCH = "grep -r needle src && find src -name '*.txt' && rg -l needle src && git --version"


@pytest.mark.parametrize("image", ["reeval-test-musl", "reeval-test-busybox"])
@pytest.mark.parametrize(("kind", "name"), [(claude_code, "claude-sonnet-5-6"), (codex, "gpt-5.5")])
async def test_its_shell_works(docker_engine, start_agent, kind, name, image):
    script = [[{"write": {"src/a.txt": "needle\n"}}, {"exec": SEARCH}, {"reply": "Found."}]]
    with ScriptedModel(script) as model:
        agent = await start_agent(kind(name, base_url=model.url), docker(image=image))
        assert (await agent.send("search")).text == "Found."
    (search,) = agent.calls("shell")
    assert search.ok
    assert "src/a.txt:needle\nsrc/a.txt\nsrc/a.txt\ngit version" in search.output
    assert agent.session.version == agent.harness.version
