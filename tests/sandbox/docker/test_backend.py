import asyncio
import copy
import uuid

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.spec.declared import Origin


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"image": "a", "from": "b"}, "sets both image and from_. Keep one"),
        ({"from": "b", "dockerfile": "Dockerfile"}, "sets both from_ and dockerfile"),
        ({"image": "a", "install": "true"}, "sets both image and install"),
        ({"dockerfile": "Dockerfile", "install": ["true"]}, "as RUN lines"),
        ({"dockerfile": "gone"}, 'dockerfile in reeval.yaml does not exist (got "gone"). There is'),
        ({"dockerfile": "."}, "not its folder"),
        (
            {"memory": 4096},
            'memory in reeval.yaml must be a size such as "512m" or "4g" (got 4096)',
        ),
        ({"memory": "lots"}, "must be a size"),
        ({"memory": "4m"}, 'must be at least "64m"'),
        ({"cpus": 0}, "cpus in reeval.yaml must be a number of at least 0.1"),
        ({"pids": True}, "must be a whole number of at least 32"),
        ({"host": []}, "host in reeval.yaml must be an engine's address, a Docker context's name"),
        ({"host": ["a", 2375]}, "or a list of them"),
        ({"root": True}, 'Write user="root"'),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, options, complaint):
    (tmp_path / "Dockerfile").touch()
    with pytest.raises(ReevalError) as raised:
        Docker.from_data(options, Origin("reeval.yaml", tmp_path, is_config_file=True))
    assert complaint in raised.value.message


def test_a_declaration_survives_a_trip_through_json(tmp_path):
    (tmp_path / "Dockerfile").touch()
    declared = Docker(dockerfile=tmp_path / "Dockerfile", memory="1.5GB", host=["a", "b"])
    assert Docker.model_validate(declared.model_dump(mode="json")) == declared


def test_each_engine_has_a_sandbox_with_a_single_host():
    assert Docker(host=["a", "a"]).per_engine() == {"": Docker(host="a")}
    assert Docker(host=["a", "b"], cpus=1).per_engine() == {
        name: Docker(host=name, cpus=1) for name in "ab"
    }


@pytest.fixture
def inspect(docker_engine):
    async def inspect(sandbox):
        name = (await sandbox.read("/proc/sys/kernel/hostname")).decode().strip()
        return docker_engine.inspect_container(name)

    return inspect


async def test_limits_are_set_and_cpus_capped(start, plain, inspect, docker_engine):
    backend = Docker(image=plain.image, memory="1.5g", cpus=4096, pids=99)
    limits = (await inspect(await start(backend)))["HostConfig"]
    assert (limits["Memory"], limits["PidsLimit"]) == (3 << 29, 99)
    assert limits["NanoCpus"] == docker_engine.info()["NCPU"] * 10**9


async def test_an_engine_that_cannot_limit_cpus_is_not_asked_to(
    start, plain, inspect, docker_engine, said
):
    client = copy.copy(docker_engine)
    vars(client).update(vars(docker_engine))
    lack = {"CpuCfsQuota": False, "Warnings": ["WARNING: No cpu cfs quota support"]}
    client.info = lambda: docker_engine.info() | lack

    class Rootless(Docker):
        def client(self):
            return client

    backend = Rootless(image=plain.image)
    assert backend.diagnose().endswith("GB, cannot limit cpus")
    assert (await inspect(await start(backend)))["HostConfig"]["NanoCpus"] == 0
    assert said == ["warning: the engine lacks the cgroups to limit cpus"]


async def test_the_agent_has_no_privileges(container, sh):
    assert await sh(container, "id") == "uid=10001(reeval) gid=10001(reeval) groups=10001(reeval)\n"
    status = dict(
        line.split(":\t")
        for line in (await sh(container, "grep -P ':\\t' /proc/self/status")).splitlines()
    )
    assert {status[name] for name in ("CapEff", "CapPrm", "CapInh", "CapAmb")} == {"0" * 16}
    assert status["NoNewPrivs"] == "1"
    for forbidden in ("kill -0 1", "echo > /proc/1/fd/1", "ls /reeval/private", "touch /usr/x"):
        assert (await container.exec(forbidden)).exit_code != 0, forbidden


async def test_files_are_read_and_written_with_the_agents_rights(container, sh):
    before = await container.mark()
    targets = ["/etc/shadow", "/reeval/private/store/HEAD", "/proc/1/fd/0", "/proc/1/environ"]
    for target in [*targets, "/proc/self/mem", "/proc/self/fd/1", "/proc/self/cwd/etc/shadow"]:
        await sh(container, f"ln -sf {target} link")
        assert await container.read("link") is None, target
    assert "root:" not in (await container.diff([(before, await container.mark())])).patch
    for target in targets:
        with pytest.raises(ReevalError, match="cannot write") as raised:
            await container.write({target: b"x"})
        assert raised.value.code is Code.MISUSE
    await container.write({"a/b": b"", "/tmp/c": b""})
    assert await sh(container, "stat -c %u:%g a a/b /tmp/c") == "10001:10001\n" * 3


FILL_THE_PID_LIMIT = """python3 -c '
import os, time
try:
    while os.fork(): pass
    time.sleep(600)
except OSError: pass'
"""


@pytest.mark.parametrize(
    "damage",
    [
        "kill -9 -1; kill -9 1; kill -STOP 1",
        "for p in $(grep -l python /proc/[0-9]*/comm | cut -d/ -f3); do kill -9 $p; done",
        'rm -rf "$PWD" ~ /tmp /reeval',
        "chmod -R 000 * .git; chmod 000 . ~",
        FILL_THE_PID_LIMIT,
        "bomb() { bomb | bomb & }; bomb",
    ],
    ids=["kill all", "kill python", "rm", "chmod", "pids", "fork bomb"],
)
async def test_checks_still_run_after_the_agent_does_damage(start, plain, sh, damage):
    container = await start(Docker(image=plain.image, pids=64, cpus=0.5))
    await sh(container, "git init -q; touch old")
    before = await container.mark()
    await container.exec(damage, timeout=30)
    await container.exec("sleep 0.2")
    await container.write({"hidden/test": b"passed\n"})
    assert await sh(container, "touch ~/x /tmp/x; cat hidden/test | cat | cat") == "passed\n"
    assert "+passed" in (await container.diff([(before, await container.mark())])).patch
    await container.check_health()


async def test_a_kill_for_memory_is_named(start, plain, sh):
    container = await start(Docker(image=plain.image, memory="64m"))
    assert await sh(container, "cat /proc/self/oom_score_adj") == "1000\n"
    flood = await container.exec("head -c 1000000000 /dev/zero")
    assert (flood.exit_code, flood.truncated) == (0, True)
    await container.check_health()
    assert (await container.exec(["python3", "-c", "b'x' * 500_000_000"])).exit_code == 137
    with pytest.raises(ReevalError, match="1 process killed at the 64m limit") as raised:
        await container.check_health()
    assert raised.value.code is Code.OUT_OF_MEMORY


async def test_a_dead_container_is_no_result(container, inspect, docker_engine):
    id = (await inspect(container))["Id"]
    running = asyncio.create_task(container.exec("sleep 600"))
    await asyncio.to_thread(docker_engine.kill, id)
    with pytest.raises(ReevalError, match="the sandbox died") as raised:
        await running
    assert raised.value.code is Code.SANDBOX_FAILED


async def test_a_paused_container_is_still_removed(container, inspect, docker_engine):
    id = (await inspect(container))["Id"]
    docker_engine.pause(id)
    await container.close()
    assert not docker_engine.containers(all=True, filters={"id": id})


@pytest.fixture
def derive(docker_engine, plain):
    """`derive(script, *changes)` gives the backend of an image made from the plain one."""
    images = []

    def derive(script, *changes):
        maker = docker_engine.create_container(
            plain.image, ["sh", "-c", script], network_disabled=True
        )
        docker_engine.start(maker)
        docker_engine.wait(maker)
        images.append(docker_engine.commit(maker, message=uuid.uuid4().hex, changes=changes)["Id"])
        docker_engine.remove_container(maker)
        return Docker(image=images[-1])

    yield derive
    for image in images:
        docker_engine.remove_image(image)


async def test_an_images_own_settings_do_not_get_in_the_way(derive, start, sh):
    backend = derive(
        "mkdir -p /reeval/workspace/src; chown 10001 /reeval; rm -r /tmp",
        'ENTRYPOINT ["false"]',
        'CMD ["extra"]',
        "USER nobody",
        "WORKDIR /root",
        "ENV TOOL=1 HOME=/root PYTHONHOME=/nowhere",
    )
    sandbox = await start(backend)
    assert await sh(sandbox, "touch src/x /tmp/x; echo $TOOL $HOME") == "1 /home/reeval\n"
    assert (await sandbox.exec("mv /reeval/private /reeval/mine")).exit_code != 0


@pytest.mark.parametrize("program", ["python3", "git"])
async def test_an_image_gets_the_program_that_it_lacks(derive, start, sh, program):
    sandbox = await start(derive(f"rm /usr/bin/{program}"))
    found = await sh(sandbox, "command -v python3; command -v git")
    assert {*found.split()} - {"/usr/bin/python3", "/usr/bin/git"} == {f"/.reeval/bin/{program}"}
