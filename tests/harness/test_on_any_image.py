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


def test_an_eval_needs_nothing_of_an_image_whose_python_is_too_old(project, docker_engine):
    project.config("""
        sandbox:
          kind: docker
          from: reeval-test-musl
          install: ["printf '#!/bin/sh\\\\necho old; exit 1' > /bin/python3; chmod +x /bin/python3"]
    """)
    project.evals("""
        clock = mcp.mock([{"name": "now", "returns": "noon"}])
        steps = [{"mcp": "clock/now"}, {"exec": "rm gone; echo work > made"}]

        @pytest.mark.reeval(
            runs=2,
            environment=Environment("e", setup=["touch gone set-up"], mcp={"clock": clock}),
            harness=fake_harness(script=[steps]),
        )
        async def test_a(c):
            turn = await c.send("go")
            assert turn.called_mcp("clock", "now")
            assert (await c.exec("python3")).stdout == "old\\n"
            await c.serve("httpd -f -p $PORT")
            sealed = await c.seal(keep=["*"])
            assert (await sealed.exec("ls")).stdout == "made\\nset-up\\n"
    """)
    result = project.run()
    assert result.outcomes == {"passed": 2}, result.out
    (volume,) = result.attempts[1]["volumes"]
    assert docker_engine.inspect_volume(volume)
    assert docker_engine.inspect_image(result.attempts[1]["image"])
