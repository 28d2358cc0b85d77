"""No file that is copied in holds a known secret, and the cache keeps none."""

import json
import subprocess
from dataclasses import replace

import pytest

from pytest_reeval import directory, docker
from pytest_reeval.common.errors import ReevalError

KEY = "Zq8Lw2Xv7Tb1Ky6Hs3Jd9Fg5Mc0Pe4Un"
ENVRC = f"export A={KEY}\n"
MANIFEST = f"---\nname: house\ndescription: Greets.\n---\n{ENVRC}"


@pytest.fixture
def host(host):
    return replace(host, variables={**host.variables, "SOME_API_KEY": KEY})


def test_every_source_is_masked_unless_the_secret_is_exposed(project, commit, tmp_path):
    padding = {f"pad/{n}": "" for n in range(201)}
    commit("remote", {"in-git": ENVRC, "house/SKILL.md": MANIFEST})
    for path in ("app/.envrc", "hidden/key", "plug/key", *padding):
        project.write(path, ENVRC)
    project.write("plug/.claude-plugin/plugin.json", json.dumps({"name": "plug"}))
    project.write(".env", f"PLAIN={KEY}")
    project.evals(f"""
        URL = "file://{tmp_path}/remote"
        base = Environment(
            "base",
            workspace=git(URL, init=True),
            files=[directory("app"), directory("pad")],
            rules=file("app/.envrc"),
            skills=skill.git(URL, path="house"),
            plugins=plugin.local("plug"),
            env={{"PLAIN": secret(hosts=["example.com"])}},
        )
        exposed = base.extend("exposed", env={{"PLAIN": secret(expose=True)}})
        COUNT = '''(cat .envrc 0 in-git AGENTS.md key ~/.agents/skills/house/SKILL.md \\
            ~/.reeval/plugins/plug/key; git show HEAD:in-git) | grep -c 'A=%s' '''

        async def count(c, value):
            sealed = await c.seal(keep=["*"], files=directory("hidden"))
            return int((await sealed.exec(COUNT % value)).stdout)

        @pytest.mark.reeval(environment=base)
        async def test_masked(c):
            assert await count(c, "REDACTED$") == 8

        @pytest.mark.reeval(environment=exposed)
        async def test_exposed(c):
            assert await count(c, "Zq8") == 8
    """)
    assert project.run().outcomes == {"passed": 2}

    result = project.run("-k", "masked")

    assert result.outcomes["passed"] == 1
    assert any(".envrc" in note and "expose=True" in note for note in result.record["notes"])
    assert subprocess.run(["grep", "-r", KEY, project.root / ".reeval"]).returncode == 1
    assert not list(project.root.glob(".reeval/cache/git/*/objects"))


def test_a_project_that_uses_a_word_of_its_env_file_still_works(project):
    settings = "STORAGE_KEY=shopping_cart\nSMTP_PASSWORD=marigold\nURL=db://a:Kq7vX92mZpL0@db\n"
    project.write(".env", settings)
    project.write("app/.envrc", settings)
    project.write("app/marigold.py", "STORAGE_KEY = 'shopping_cart'\nshopping_cart = [STORAGE_KEY]")
    project.evals("""
        @pytest.mark.reeval(environment=Environment("app", files=directory("app")))
        async def test_a(c):
            await c.send("Go.")
            ran = await c.exec("python3 -c 'import marigold; print(*marigold.shopping_cart)'")
            assert ran.stdout.strip() == "shopping_cart"
            assert (await c.read_file(".envrc")).count("REDACTED") == 3
    """)

    assert project.run().outcomes == {"passed": 1}


async def test_a_repository_that_has_one_in_its_history_is_refused(commit, tmp_path, open_sandbox):
    commit("app", {"a": ENVRC})
    commit("app", {"a": ""})

    with pytest.raises(ReevalError, match="in its history"):
        await open_sandbox(files=directory(tmp_path / "app", default_ignores=False))
    await open_sandbox(
        files=directory(tmp_path / "app", default_ignores=False, glob=["*", "!.git/"])
    )


@pytest.mark.docker
async def test_an_image_is_built_without_one(docker_engine, folder, open_sandbox, sh, said):
    dockerfile = "ARG REEVAL_BASE\nFROM $REEVAL_BASE\nCOPY . /app\n"
    context = folder("image", {"Dockerfile": dockerfile, ".envrc": ENVRC})

    ready = await open_sandbox(sandbox=docker(dockerfile=context / "Dockerfile"))

    assert await sh(ready, "cat /app/.envrc") == "export A=REDACTED"
    assert any(".envrc" in line for line in said)
