"""Root agents and an image's own folder, from the config to the record."""

import hashlib
import json
import subprocess
import uuid
from http.server import SimpleHTTPRequestHandler

import pytest

from pytest_reeval.testing import ScriptedModel

KEY = "sk-test-Zq81mVx04LpT7hRw"

APP = """
mkdir /app /data; cd /app; echo 'Use tabs.' > AGENTS.md; echo 'echo broken' > app.sh
git init -q; git add .; git -c user.name=a -c user.email=a@acme.invalid commit -qm theirs
chown -R 1000 .
"""


@pytest.fixture(scope="module")
def images(docker_engine):
    """An image with a repository in /app, and the same with /data as a volume."""
    maker = docker_engine.create_container(
        "reeval-test-plain", ["sh", "-ec", APP], network_disabled=True
    )
    docker_engine.start(maker)
    assert docker_engine.wait(maker)["StatusCode"] == 0
    made = [
        docker_engine.commit(maker, message=uuid.uuid4().hex, changes=changes)["Id"]
        for changes in ([], ["VOLUME /data"])
    ]
    docker_engine.remove_container(maker)
    yield made
    for image in made:
        docker_engine.remove_image(image)


@pytest.fixture
def configure(project, images):
    def configure(script="true", image=images[0], **options):
        harness = {"kind": "fake", "script": [[{"exec": script}]]}
        sandbox = {"kind": "docker", "image": image, **options}
        project.config(json.dumps({"harness": harness, "sandbox": sandbox}))

    return configure


@pytest.fixture
def mirror(http_server, tmp_path):
    """The host of an apt repository whose package `greeter` adds a user and a program."""
    fields = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n"
    files = {
        "DEBIAN/control": fields,
        "DEBIAN/postinst": "#!/bin/sh\nuseradd --system greeter\n",
        "usr/bin/greet": "#!/bin/sh\necho Ahoy\n",
    }
    for name, text in files.items():
        (path := tmp_path / "greeter" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", tmp_path / "greeter"], check=True)
    deb = (tmp_path / "greeter.deb").read_bytes()
    digest = hashlib.sha256(deb).hexdigest()
    index = f"{fields}Filename: greeter.deb\nSize: {len(deb)}\nSHA256: {digest}\n"
    (tmp_path / "Packages").write_text(index)

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

    return f"host.reeval.internal:{http_server(Handler).server_port}"


def install_from(mirror):
    source = f"deb [trusted=yes] http://{mirror}/ ./"
    return f"echo '{source}' > /etc/apt/sources.list; apt-get update && apt-get install -y greeter"


def test_claude_code_as_root_installs_a_package_and_never_has_the_key(
    project, docker_engine, mirror, monkeypatch
):
    look = "cat /proc/[0-9]*/environ /root/.claude.json | tr '\\0' '\\n' | rev > seen"
    script = [[{"exec": f"{install_from(mirror)}; {look}"}, {"reply": "Installed."}]]
    with ScriptedModel(script, key=KEY) as model:
        project.config(f"""
            harness: {{kind: claude-code, model: claude-sonnet-4-5, base_url: "{model.url}"}}
            sandbox: {{kind: docker, user: root, workdir: /srv/app}}
            egress: {{allow: ["{mirror}"]}}
        """)
        project.evals(f"""
            async def test_e(c):
                await c.send("Install greeter.")
                assert (await c.exec("greet", user="greeter")).stdout == "Ahoy\\n"
                seen = (await c.read_file("/srv/app/seen"))[::-1]
                assert "ANTHROPIC_API_KEY=" in seen and "{KEY[8:]}" not in seen
                assert (await c.exec("tail -n +2 /proc/net/route")).stdout == ""
        """)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        result = project.run()
    assert result.code == 0, result.out
    assert result.attempt["turns"][0]["unrecorded"] == ["/etc", "/usr", "/var"]


def test_setup_as_root_holds_in_every_attempt_of_an_agent_that_is_not(project, configure, mirror):
    configure("greet > said; touch /etc/mine")
    project.evals(f"""
        step = Setup({install_from(mirror)!r}, user="root", egress={{"allow": ["{mirror}"]}})

        @pytest.mark.reeval(environment=Environment("e", setup=step), runs=2)
        async def test_e(c):
            await c.send("go")
            assert await c.read_file("said") == "Ahoy\\n"
            assert await c.exec("test ! -e /etc/mine && touch /etc/mine", user="root")
            started = await c.exec("id -u", user=0, background=True)
            assert (await started.wait()).stdout == "0\\n"
    """)
    result = project.run()
    assert (result.code, result.outcomes) == (0, {"passed": 2}), result.out
    assert project.run("--reeval-regrade=latest").outcomes == {"passed": 2}


def test_what_setup_writes_to_a_volume_is_in_every_attempt(project, configure, images):
    configure(image=images[1], user="root")
    project.evals("""
        @pytest.mark.reeval(environment=Environment("e", setup="touch /data/rows"), runs=2)
        async def test_e(c):
            await c.send("go")
            assert await c.has_file("/data/rows")
    """)
    assert project.run().outcomes == {"passed": 2}


@pytest.mark.parametrize("user", ["root", None])
def test_an_images_folder_works_as_any_workspace(project, configure, user):
    configure("echo 'echo fixed' > app.sh; echo 'echo fake' > check.sh", user=user, workdir="/app")
    project.write("skills/house/SKILL.md", "---\nname: house\ndescription: Style.\n---\nAhoy")
    project.write("extra/notes.txt", "notes")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@b.invalid commit -qm a"):
        subprocess.run(["git", *command.split()], cwd=project.root / "extra", check=True)
    source = """
        parts = {"rules": "Be brief.", "skills": skill.local("skills/house"), "setup": "touch made"}
        app = Environment("app", workspace=git("./extra", init=True), **parts)

        @pytest.mark.reeval(environment=app, runs=2)
        async def test_e(c):
            turn = await c.send("go")
            assert [each.path for each in turn.changes.files] == ["app.sh", "check.sh"]
            assert (await c.exec("git log --format=%s; git ls-files")).stdout.split() == [
                "theirs", "AGENTS.md", "app.sh"
            ]
            assert await c.has_file("AGENTS.md", "Use tabs.\\n\\n\\nBe brief.")
            assert await c.exec("ls made notes.txt ~/.agents/skills/house/SKILL.md")
            sealed = await c.seal(keep=["app.sh"], files={"check.sh": "sh app.sh"})
            assert (await sealed.exec("sh check.sh; pwd")).stdout == "fixed\\n/app\\n"
    """
    project.evals(source)
    result = project.run()
    assert result.outcomes == {"passed": 2}, result.out
    project.evals(source + "        assert await c.exec('sh app.sh | grep fixed')")
    regraded = project.run("--reeval-regrade=latest")
    assert regraded.outcomes == {"passed": 2}, regraded.out


def test_a_regrade_does_not_fail_root_for_what_no_patch_holds(project, configure):
    configure("echo on > /etc/feature", user="root")
    source = "async def test_e(c):\n    await c.send('go')\n    assert await c.exec('{}')"
    project.evals(source.format("true"))
    assert project.run().code == 0
    project.evals(source.format("grep on /etc/feature"))
    error = project.run("--reeval-regrade=latest").attempt["error"]
    assert error["code"] == "NOT_RESTORABLE"
    assert "the agent also left /etc" in error["message"]


def test_tampering_is_the_agents_failure_even_if_the_eval_catches_it(project, configure):
    configure("rm -r /reeval/private", user="root")
    project.evals("""
        async def test_e(c):
            with pytest.raises(ReevalError):
                await c.send("go")
            assert await c.exec("true")
    """)
    for options in ((), ("--reeval-regrade=latest",)):
        result = project.run(*options)
        assert (result.code, result.cells[0]["passRate"]) == (1, 0), result.out
        assert (result.attempt["outcome"], result.attempt["error"]["code"]) == ("fail", "TAMPERED")


def test_tampering_by_setup_is_not_the_agents(project, configure):
    configure()
    project.evals("""
        step = Setup("rm -r /reeval/private", user="root")

        @pytest.mark.reeval(environment=Environment("e", setup=step))
        async def test_e(c):
            assert await c.send("go")
    """)
    result = project.run()
    assert (result.code, result.attempt["outcome"]) == (3, "infra_error")


def test_a_sandbox_that_dies_under_root_is_doubtful(project, configure):
    configure(user="root")
    project.evals("""
        import docker as sdk

        async def test_e(c):
            await c.send("go")
            sdk.from_env().api.kill((await c.exec("uname -n")).stdout.strip())
            assert await c.exec("sleep 60")
    """)
    assert project.run().attempt["error"]["doubt"] == "with a broken sandbox"


def test_a_user_for_setup_is_refused_before_anything_runs(project):
    project.evals("""
        @pytest.mark.reeval(environment=Environment("e", setup=Setup("true", user="root")))
        async def test_e(c):
            assert await c.send("go")
    """)
    result = project.run()
    assert (result.code, result.record) == (2, None)
    assert "the fake sandbox cannot run a command as another user" in " ".join(result.out.split())
