"""`user` and `workdir`, and what protects the supervisor from root. All of it is in containers."""

import asyncio
import uuid

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox import functions
from pytest_reeval.sandbox.diff import FileChange
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.spec.declared import Origin

STORE = "/reeval/private/store"

ACCOUNTS = """
groupadd -g 2000 staff2; useradd -m -u 1000 -G staff2 app
mkdir -p /srv/site/src /root/site /home/app/site; ln -s /srv/site /site
echo old > /srv/site/src/a; echo secret > /srv/site/key; chmod 600 /srv/site/key
"""


@pytest.fixture(scope="module")
def image(docker_engine):
    maker = docker_engine.create_container(
        "reeval-test-plain", ["sh", "-ec", ACCOUNTS], network_disabled=True
    )
    docker_engine.start(maker)
    assert docker_engine.wait(maker)["StatusCode"] == 0
    image = docker_engine.commit(maker, message=uuid.uuid4().hex)["Id"]
    docker_engine.remove_container(maker)
    yield image
    docker_engine.remove_image(image)


@pytest.fixture
async def root(start, plain):
    return await start(Docker(image=plain.image, user="root"))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(
            ({"user": user}, "must be a user's name or number")
            for user in ("", "a b", "a:", "a:b:c", "a\n", -1, True, 2**32, "²")
        ),
        ({"workdir": "app"}, "must be an absolute path"),
        *(
            ({"workdir": path}, "overlaps a folder that the sandbox needs")
            for path in ("/", "//", "/tmp/", "/home", "/reeval", "/app/../proc/1")
        ),
    ],
)
def test_a_mistake_is_refused_where_it_is_written(tmp_path, options, complaint):
    with pytest.raises(ReevalError, match=complaint):
        Docker.from_data(options, Origin("reeval.yaml", tmp_path, is_config_file=True))


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (0, "root 0 0 /root"),
        ("app", "app 1000 1000 2000 /home/app"),
        ("1000:staff2", "app 1000 2000 /home/app"),
        ("daemon", "daemon 1 1 /home/reeval"),
        (4242, "user4242 4242 0 /home/reeval"),
    ],
)
async def test_commands_and_files_belong_to_the_user(start, image, sh, user, expected):
    sandbox = await start(Docker(image=image, user=user))
    await sandbox.write({"a": b"", "~/b": b""})
    assert await sh(sandbox, "echo $(id -un) $(id -u) $(id -G) $HOME") == f"{expected}\n"
    assert await sh(sandbox, "git init -q; git add a; stat -c %U . a ~/b | uniq") == (
        f"{expected.split()[0]}\n"
    )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"user": "ap"}, 'has no user "ap". Its users are: root, .*app'),
        ({"user": "app:none"}, 'has no group "none"'),
        ({"workdir": "/etc/passwd"}, "its workdir /etc/passwd is not a folder"),
    ],
)
async def test_what_the_image_lacks_is_named(start, image, options, complaint):
    with pytest.raises(ReevalError, match=complaint):
        await start(Docker(image=image, **options))


async def test_one_command_runs_as_another_user(start, image):
    sandbox = await start(Docker(image=image))
    who = "echo $(id -u) $USER $HOME"
    assert (await sandbox.exec(who, user="root")).stdout == b"0 root /root\n"
    assert (await sandbox.exec(who, user="app", env={"HOME": "/x"})).stdout == b"1000 app /x\n"
    assert (await sandbox.exec(who)).stdout == b"10001 reeval /home/reeval\n"
    missing = await sandbox.exec(who, user="deploy")
    assert missing.exit_code == 126
    assert missing.stderr.startswith(b'the sandbox has no user "deploy"')


async def test_another_user_can_read_what_its_variables_name_in_the_home(root):
    await root.write({"~/ca.pem": b"pem"})
    done = await root.exec('cat "$CA"; ls /root', env={"CA": "/root/ca.pem"}, user="daemon")
    assert (done.stdout, done.exit_code) == (b"pem", 2)


async def test_a_sandbox_with_one_user_refuses_another(sandbox):
    with pytest.raises(ReevalError, match="the fake sandbox cannot run a command as") as raised:
        await sandbox.exec("true", user="root")
    assert raised.value.code is Code.UNSUPPORTED


@pytest.mark.parametrize(("user", "owner"), [(None, "reeval"), ("app", "app"), ("root", "root")])
async def test_the_images_folder_is_the_workspace(start, image, sh, user, owner):
    sandbox = await start(Docker(image=image, user=user, workdir="/site"))
    before = await sandbox.mark()
    assert await sh(sandbox, "echo new > src/a; echo x >> key; pwd; stat -c %U src/a /srv") == (
        f"/srv/site\n{owner}\nroot\n"
    )
    diff = await sandbox.diff([(before, await sandbox.mark())])
    assert diff.files == (FileChange("key", "modified"), FileChange("src/a", "modified"))


@pytest.mark.parametrize(
    ("user", "workdir", "home"),
    [
        (None, "/root/site", "/home/reeval"),
        (None, "/new/fé e", "/home/reeval"),
        ("app", "/home/app/site", "/home/app"),
        ("root", "/root", "/home/reeval"),
    ],
)
async def test_the_workspace_and_the_home_stay_apart(start, image, sh, user, workdir, home):
    sandbox = await start(Docker(image=image, user=user, workdir=workdir))
    before = await sandbox.mark()
    assert await sh(sandbox, 'touch "$PWD/a" ~/b; echo $HOME') == f"{home}\n"
    diff = await sandbox.diff([(before, await sandbox.mark())])
    assert [change.path for change in (*diff.files, *sandbox.unmarked)] == ["a", "~/b"]


async def test_a_link_in_place_of_the_workspace_is_not_followed(start, image, sh):
    sandbox = await start(Docker(image=image, user="app", workdir="/home/app/site"))
    before = await sandbox.mark()
    await sh(sandbox, "cd; rmdir site; ln -s /etc site")
    assert await sandbox.mark() == before
    await sh(sandbox, "touch a")


async def test_as_many_files_can_be_open_as_the_engine_allows(start, plain, sh):
    class LikeDocker29(Docker):
        def container_config(self, *args):
            config = super().container_config(*args)
            config["HostConfig"]["Ulimits"] = [{"Name": "nofile", "Soft": 1024, "Hard": 4000}]
            return config

    assert await sh(await start(LikeDocker29(image=plain.image)), "ulimit -n") == "4000\n"


async def test_root_has_no_more_than_dockers_default_capabilities(root, sh):
    dockers_default, reserved = 0xA80425FB, 1 << 8 | 1 << 13 | 1 << 27
    found = await sh(root, "grep -E '^Cap(Prm|Eff|Bnd)' /proc/self/status | cut -f2 | uniq")
    assert int(found, 16) == dockers_default & ~reserved
    assert await sh(root, "grep NoNewPrivs /proc/self/status; su daemon -s /bin/sh -c whoami") == (
        "NoNewPrivs:\t1\ndaemon\n"
    )


async def test_writing_as_root_keeps_the_systems_links(root, sh):
    await sh(root, "ln -s /etc inner; touch theirs; chown daemon theirs; chmod 0 theirs")
    await root.write({"/bin/new": b"1", "inner/hosts": b"2", "theirs": b"3"})
    assert await sh(root, "test -L /bin; test ! -L inner; cat /usr/bin/new inner/hosts theirs") == (
        "123"
    )


async def test_root_cannot_reach_the_supervisors_process(root, sh):
    attach = "import ctypes, sys; sys.exit(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))"
    for forbidden in (
        "echo > /proc/1/fd/1",
        ": < /proc/1/fd/0",
        ": < /proc/1/mem",
        f"python3 -c '{attach}'",
        "prlimit --pid 1 --nofile=0:0",
        "python3 -c 'import os, resource as r; os.setgid(65533); r.prlimit(1, 7, (0, 0))'",
    ):
        assert (await root.exec(forbidden)).exit_code != 0, forbidden
    await sh(root, "for n in $(seq 64); do kill -$n 1; done; ln -s /proc/self/fd /opt/fd")
    for path in ("/opt/fd/1", "/proc/1/fd/1", "/proc/self/mem"):
        with pytest.raises(ReevalError, match="cannot write"):
            await root.write({path: b"not a frame"})
    assert await sh(root, "echo alive") == "alive\n"


WATCH_GIT = """
import os
print(flush=True)
while True:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if open(f"/proc/{pid}/cmdline").read().startswith("git\\0"):
                os.readlink(f"/proc/{pid}/fd/1")
                print("reached", flush=True)
        except PermissionError:
            print("denied", flush=True)
        except OSError:
            pass
"""


async def test_root_cannot_reach_the_supervisors_git(root, sh):
    await sh(root, "head -c 30000000 /dev/urandom > slow")
    watcher = await root.spawn(["python3", "-c", WATCH_GIT])
    await watcher.stdout.readline()
    await root.mark()
    await watcher.kill()
    assert set((await watcher.stdout.read()).split()) == {b"denied"}


@pytest.mark.parametrize(
    "tampering",
    [
        "rm -r /reeval/private",
        f"echo '[diff] external = true' >> {STORE}/config",
        f"cd {STORE}; cp -p state /tmp; printf x | dd of=state conv=notrunc; cp -p /tmp/state .",
        f"rm {STORE}/objects/pack/*.idx",
        f"mkdir {STORE}/refs/replace",
        "cp -a /reeval /copy; mv /reeval /old; mv /copy /reeval",
        "rm /dev/null",
    ],
    ids=["deleted", "config", "times put back", "baseline", "added", "swapped", "null"],
)
@pytest.mark.parametrize("agent", ["root", None])
async def test_a_change_to_the_records_is_found(start, plain, agent, tampering):
    sandbox = await start(Docker(image=plain.image, user=agent))
    await sandbox.write({"a": b"a"})
    await sandbox.mark()
    assert (await sandbox.exec(f"sleep 0.02; {tampering}", user="root")).exit_code == 0
    for call in (sandbox.mark, sandbox.check_health):
        with pytest.raises(ReevalError, match=f"({STORE}.*|/dev/null) was changed") as raised:
            await call()
        assert raised.value.code is Code.TAMPERED


async def test_killing_the_supervisors_work_is_found(root, sh):
    await sh(root, "head -c 30000000 /dev/urandom > slow")
    await sh(root, "(sleep 0.1; while :; do kill -9 -1 || :; done) & sleep 0.05")
    await root.exec("sleep 5")
    with pytest.raises(ReevalError, match="keeps killing its mark") as raised:
        await root.mark()
    assert raised.value.code is Code.TAMPERED


async def test_holding_up_the_last_mark_of_a_turn_is_found(root, monkeypatch):
    monkeypatch.setattr(functions, "LAST_CALL_SECONDS", 0.2)
    await root.mark()
    holder = await root.spawn(f"flock {STORE}/lock sh -c 'echo; sleep 600'")
    await holder.stdout.readline()

    async def turn():
        try:
            await root.mark()
        finally:
            await root.mark()

    with pytest.raises(ReevalError, match="a process holds up its mark") as raised:
        await asyncio.wait_for(turn(), 0.2)
    assert raised.value.code is Code.TAMPERED


async def test_the_evals_own_root_command_may_upgrade_git(container):
    before = await container.mark()
    upgrade = "cp /usr/bin/git /tmp; mv /tmp/git /usr/bin; touch new"
    assert (await container.exec(upgrade, user="root")).exit_code == 0
    diff = await container.diff([(before, await container.mark())])
    assert diff.files == (FileChange("new", "added"),)


@pytest.mark.parametrize(
    "damage",
    [
        "kill -9 -1",
        "rm -rf /tmp /root /dev/fd $PWD; touch /tmp $PWD /x; mv /x /dev/null",
        "cat /reeval/private/store/* /reeval/private/store/objects/pack/*",
        "printf '[core]\\nfsmonitor = false\\nbare = 7' | tee /etc/gitconfig ~/.gitconfig",
        "rm /etc/passwd /etc/group",
        "echo /no.so > /etc/ld.so.preload; rm -r /usr/bin/git /usr/lib/python3* /lib/*/libz.so*",
        "rm -rf /.reeval/*; mv /.reeval /old; mkdir /.reeval",
    ],
    ids=["kill all", "folders", "reading", "git config", "accounts", "programs", "runtime"],
)
async def test_other_damage_by_root_is_no_tampering(root, sh, damage):
    before = await root.mark()
    await root.exec(damage)
    await root.write({"hidden/test": b"passed\n"})
    assert await sh(root, "touch ~/x /tmp/x; cat hidden/test") == "passed\n"
    assert "+passed" in (await root.diff([(before, await root.mark())])).patch
    await root.check_health()


async def test_changes_to_the_system_are_listed(root, sh):
    async def after(script):
        await root.mark()
        await sh(root, script)
        await root.mark()
        return await root.changed_system_folders()

    await sh(root, "sleep 0.02")
    assert await after("touch a ~/b /tmp/c") == []
    assert await after("echo >> /etc/hosts; rm /usr/bin/yes") == ["/etc", "/usr"]
