import hashlib
import io
import json
import tarfile

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.spec.backend import ImageLayer


@pytest.fixture
def make_base(docker_engine, unique):
    """An image of the user's own: reeval-test-plain, changed by a command."""
    name = f"reeval-test-{unique}"

    def make_base(command, **options):
        created = docker_engine.create_container(
            "reeval-test-plain", ["sh", "-ec", command], network_disabled=True
        )
        docker_engine.start(created)
        assert docker_engine.wait(created)["StatusCode"] == 0
        docker_engine.commit(created, name, **options)
        docker_engine.remove_container(created)
        return name

    yield make_base
    docker_engine.remove_image(name)


def test_the_default_image_has_the_toolchain_and_the_user(default_image, sh):
    assert sh(default_image, "id -u; id -gn; cd; pwd; touch a /reeval/workspace/a").split() == [
        "10001",
        "reeval",
        "/home/reeval",
    ]
    assert sh(default_image, "node --version").startswith("v22.")
    sh(default_image, "for t in bash curl git npm ps python rg; do command -v $t; done")
    sh(default_image, "python3 -m pip --version; python3 -c 'import ensurepip, venv'")
    sh(default_image, "test -s /etc/ssl/certs/ca-certificates.crt; ! ls /usr/lib/python3*/EXTERN*")


def test_a_login_shell_keeps_the_path(default_image, sh):
    assert sh(default_image, "PATH=/mine:$PATH bash -lc 'echo $PATH'").startswith("/mine:")


async def test_a_warm_image_is_only_looked_up(prepare, default_image, said, host):
    assert await prepare() == default_image
    assert said == []
    assert not host.cache.exists()


async def test_image_is_used_as_is(prepare, docker_engine):
    layer = ImageLayer(title="a layer", run=("false",))
    used = await prepare(image="reeval-test-plain", layers=[layer])
    assert used == docker_engine.inspect_image("reeval-test-plain")["Id"]


async def test_image_gets_only_the_plugin_builds_that_it_lacks(prepare, sh, tmp_path, unique):
    (folder := tmp_path / "plugin").mkdir()
    (folder / "source").touch()
    lacked = ImageLayer(title="a", run=(f"echo {unique} > /opt/a/x",), context=(folder, "/opt/a"))
    present = ImageLayer(title="b", run=("false",), context=(folder, "/usr/lib"))
    image = await prepare(image="reeval-test-plain", layers=[lacked, present])
    assert sh(image, "cat /opt/a/x", user="nobody") == unique


async def test_image_is_not_pulled_unasked(prepare, serve):
    asked = []
    registry = serve(lambda request: (asked.append(request.path), (404, b""))[1])
    with pytest.raises(ReevalError, match="used as is, so pull or build it first") as raised:
        await prepare(image=f"{registry}/absent")
    assert raised.value.code is Code.IMAGE_MISSING
    assert asked == []


async def test_install_is_rebuilt_only_when_a_command_changes(prepare, sh, said, unique):
    first = await prepare(install=[f"echo {unique} > /one", "id -u > /two"])
    assert sh(first, "cat /one /two").split() == [unique, "0"]
    assert said[0] == "building the install layer ..."
    assert said[-1].startswith("building the install layer: done in ")
    said.clear()
    assert await prepare(install=[f"echo {unique} > /one", "id -u > /two"]) == first
    assert said == []
    assert await prepare(install=[f"echo {unique} > /one"]) != first


async def test_plugins_go_above_a_shared_harness(prepare, sh, said, tmp_path, unique):
    folder = tmp_path / "my plugin é"
    folder.mkdir(mode=0o700)
    (folder / "source.txt").write_text("one")
    (folder / "source.txt").chmod(0o600)
    harness = ImageLayer(title="the agent", run=(f"echo {unique} > /agent",))
    plugin = ImageLayer(
        title="the plugin", run=("cp /agent /opt/p/built",), context=(folder, "/opt/p")
    )

    image = await prepare(layers=[plugin, harness])
    assert sh(image, "cat /opt/p/built /opt/p/source.txt").split() == [unique, "one"]

    (folder / "source.txt").write_text("two")
    assert sh(await prepare(layers=[harness, plugin]), "cat /opt/p/source.txt") == "two"
    assert said.count("building the agent ...") == 1


async def test_from_keeps_the_users_tools_and_brings_node(make_base, prepare, sh, unique):
    base = make_base(
        "printf '#!/bin/sh\\necho mine' > /usr/local/bin/node; chmod +x /usr/local/bin/node\n"
        "for t in ps rg python; do cp /usr/local/bin/node /usr/local/bin/$t; done\n"
        "find /usr/lib/python3* -name '*.pyc' -delete",
        changes=["USER nobody", "ENV MINE=kept", 'ENTRYPOINT ["false"]'],
    )
    agent = ImageLayer(
        title="the agent",
        run=(
            "mkdir /cli && cd /cli"
            """ && echo '{"name": "cli", "version": "1.0.0", "bin": "cli.js"}' > package.json"""
            " && printf '#!/usr/bin/env node\\nconsole.log(process.version)' > cli.js"
            " && npm install --global --offline .",
        ),
    )
    image = await prepare(from_=base, layers=[agent])

    assert sh(image, "node; rg; echo $MINE").split() == ["mine", "mine", "kept"]
    assert sh(image, "bash -lc cli").startswith("v22.")
    sh(image, "python3 -m pip --version; ls /usr/lib/python3*/asyncio/__pycache__/tasks.*.pyc")


async def test_a_base_without_apt_gets_the_runtime_in_place_of_the_toolchain(
    prepare, start, unique
):
    image = await prepare(from_="reeval-test-musl", install=[f"echo {unique} > /installed"])
    sandbox = await start(Docker(), image)
    done = await sandbox.exec("cat /installed; command -v git node")
    assert done.stdout.decode().split() == [unique, "/.reeval/bin/git"]


@pytest.mark.parametrize("option", ["from_", "image"])
async def test_an_absent_image_is_pulled_and_runs_though_it_is_empty(
    prepare, start, serve, docker_engine, said, unique, option
):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(unique))
    blobs = {}

    def blob(kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        blobs[digest] = data
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "size": len(data),
            "digest": digest,
        }

    layers = [blob("layer.v1.tar", layer.getvalue())]
    config = {
        "os": "linux",
        "architecture": docker_engine.version()["Arch"],
        "rootfs": {"type": "layers", "diff_ids": [layers[0]["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": layers,
    }
    registry = serve(
        lambda request: (
            200,
            blobs.get(request.path.split("/")[-1], json.dumps(manifest).encode()),
        ),
        content_type="application/vnd.oci.image.manifest.v1+json",
    )
    name = f"{registry}/empty:1"

    try:
        sandbox = await start(Docker(), await prepare(**{option: name}, pull=option == "image"))
        before = await sandbox.mark()
        await sandbox.exec(["/usr/bin/env", "bash", "-c", f"ls /{unique} > found"])
        assert f"+/{unique}\n" in (await sandbox.diff([(before, await sandbox.mark())])).patch
        await sandbox.close()
    finally:
        docker_engine.remove_image(name)
    assert said[0] == f"pulling {name} ..."


@pytest.mark.parametrize(
    ("status", "code", "fix", "retries"),
    [
        (404, Code.IMAGE_CONFIG, "Check the image's name", 0),
        (503, Code.IMAGE_TRANSIENT, "check the connection", 2),
    ],
)
async def test_a_failed_pull_is_classed(prepare, serve, said, status, code, fix, retries):
    registry = serve(lambda request: (200 if request.path == "/v2/" else status, b"{}"))
    with pytest.raises(ReevalError, match=fix) as raised:
        await prepare(from_=f"{registry}/absent")
    assert raised.value.code is code
    assert sum("trying again" in line for line in said) == retries


@pytest.mark.parametrize("option", ["image", "from_"])
async def test_a_name_that_cannot_be_is_one_line(prepare, option):
    with pytest.raises(ReevalError, match="Not A Name") as raised:
        await prepare(**{option: "Not A Name"})
    assert "\n" not in raised.value.message
