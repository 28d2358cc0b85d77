import asyncio
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import Docker, cleanup, volumes
from pytest_reeval.sandbox.docker.images import probe
from pytest_reeval.spec.backend import MountedImage, PackageLayer

INSTALL = (
    "mkdir /cli && cd /cli"
    """ && echo '{"name": "acme", "version": "1.0.0", "bin": "cli.js"}' > package.json"""
    " && printf '#!/usr/bin/env -S node --title=kept\\nconsole.log(process.title)' > cli.js"
    " && npm install --global --offline --install-links ."
)

PREPARE = """
import asyncio, os, pathlib, pickle, sys
from pytest_reeval import docker
from pytest_reeval.common.host import Host

host = Host(root=pathlib.Path.cwd(), variables=dict(os.environ), say=print, once=None)
asyncio.run(docker().prepare([pickle.loads(bytes.fromhex(sys.argv[1]))], host))
"""


@pytest.fixture
def own_volumes(docker_engine, unique):
    """The names of this test's volumes, which are removed after it."""

    def own_volumes():
        return [v["Name"] for v in docker_engine.volumes()["Volumes"] or () if unique in v["Name"]]

    yield own_volumes
    for name in own_volumes():
        volumes.remove(docker_engine, name)


@pytest.fixture
def agent(unique, own_volumes):
    folder = "/opt/reeval/agents/acme"
    return PackageLayer(title=unique, run=(INSTALL,), folder=folder, test="command -v acme")


@pytest.fixture
def quick(agent):
    """An agent that is installed without npm."""
    return replace(agent, run=(f"echo whole > {agent.folder}/file",))


def volume_of(image):
    return list(MountedImage.parse(image).mounts)[-1]


async def test_one_install_serves_every_image(agent, prepare, start, said, unique, docker_engine):
    older_node = "printf '#!/bin/sh\\necho own' > /usr/local/sbin/node; chmod +x /usr/local/sbin/*"
    images = [
        await prepare(layers=[agent], **options)
        for options in (
            {"image": "reeval-test-musl"},
            {"image": "reeval-test-busybox"},
            {"install": [f"{older_node} # {unique}"]},
        )
    ]
    assert said.count(f"installing {unique} ...") == 1
    assert MountedImage.parse(images[0]).id == docker_engine.inspect_image("reeval-test-musl")["Id"]
    for image in images:
        sandbox = await start(Docker(), image)
        for command, env in [(["acme"], {}), ("bash -lc acme", {}), ("acme", {"PATH": "/bin"})]:
            assert (await sandbox.exec(command, env=env)).stdout == b"kept\n"
    assert (await sandbox.exec("node")).stdout == b"own\n"


async def test_a_snapshot_keeps_the_volumes_and_root_cannot_write_them(quick, prepare, start):
    backend = Docker(user="root")
    first = await start(backend, await prepare(image="reeval-test-musl", layers=[quick]))
    frozen = await first.freeze()
    try:
        second = await start(backend, frozen)
        for folder in (quick.folder, "/.reeval"):
            assert b"Read-only" in (await second.exec(f"touch {folder}/file")).stderr
        assert await second.read(f"{quick.folder}/file") == b"whole\n"
        await second.close()
    finally:
        await backend.discard(frozen)


async def test_an_image_that_has_everything_needs_no_volume(quick, prepare, said):
    image = await prepare(
        image="reeval-test-plain", layers=[replace(quick, test="command -v curl")]
    )
    assert (MountedImage.parse(image).mounts, said) == ({}, [])


async def test_an_image_is_asked_once(prepare, monkeypatch, host, tmp_path):
    host.variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    first = await prepare(image="reeval-test-plain")
    monkeypatch.delattr(probe, "_run")
    assert await prepare(image="reeval-test-plain") == first


async def test_the_images_libraries_and_variables_do_not_reach_the_runtime(prepare, start):
    sandbox = await start(Docker(user="root"), await prepare(image="reeval-test-musl"))
    await sandbox.exec("echo broken > /lib/libz.so.1; echo /lib/libz.so.1 > /etc/ld.so.preload")
    code = "import ssl, zlib; print(len(ssl.create_default_context().get_ca_certs()) > 50)"
    done = await sandbox.exec(
        f"git init -q && git ls-remote . && python3 -c '{code}'", env={"LD_LIBRARY_PATH": "/lib"}
    )
    assert (done.stdout, done.stderr) == (b"True\n", b"")


async def test_runs_at_once_fill_one_volume(quick, prepare, own_volumes):
    images = await asyncio.gather(*(prepare(layers=[quick]) for _ in range(3)))
    assert len(set(images)) == 1
    assert sorted(own_volumes()) == [volume_of(images[0]), f"{volume_of(images[0])}-ready"]


async def test_a_failed_install_leaves_nothing(agent, prepare, own_volumes):
    with pytest.raises(ReevalError, match="`false` exited with 1") as raised:
        await prepare(layers=[replace(agent, run=("false",))])
    assert (raised.value.code, own_volumes()) == (Code.IMAGE_CONFIG, [])


async def test_a_volume_that_a_killed_run_began_is_not_used(
    quick, prepare, start, serve, own_volumes, docker_engine, eventually, tmp_path
):
    killed = []

    def kill_the_first_run(request):
        if not killed:
            killed.append(os.kill(run.pid, 9))
        return 200, b""

    slow = replace(quick, run=(f"curl -s --noproxy '*' {serve(kill_the_first_run)}", *quick.run))
    command = [sys.executable, "-c", PREPARE, pickle.dumps(slow).hex()]
    with subprocess.Popen(command, cwd=tmp_path) as run:
        assert await asyncio.to_thread(run.wait) == -9

    image = await prepare(layers=[slow])
    assert await (await start(Docker(), image)).read(f"{quick.folder}/file") == b"whole\n"

    def only_the_whole_one_is_left():
        cleanup.remove_orphans(docker_engine)
        return sorted(own_volumes()) == [volume_of(image), f"{volume_of(image)}-ready"]

    await eventually(only_the_whole_one_is_left)


async def test_a_pruned_volume_is_filled_again(quick, prepare, docker_engine):
    first = volume_of(await prepare(layers=[quick]))
    docker_engine.remove_volume(first)
    docker_engine.create_volume(first)  # An engine does this when a container names it.
    assert volume_of(await prepare(layers=[quick])) != first


async def test_only_unused_volumes_are_stale(quick, prepare, start, docker_engine, own_volumes):
    images = [await prepare(layers=[replace(quick, run=(f"true {n}",))]) for n in range(3)]
    recorded, mounted, stale = map(volume_of, images)
    await start(Docker(), images[1])
    others = {volume["Name"] for volume in docker_engine.volumes()["Volumes"]} - {mounted, stale}
    assert volumes.remove_stale(docker_engine, others) == [stale]
    assert {name.removesuffix("-ready") for name in own_volumes()} == {recorded, mounted}
