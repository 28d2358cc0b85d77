"""Run as whoever runs pytest. For root, the last test runs them again as an ordinary user."""

import asyncio
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_reeval import Environment, bubblewrap, claude_code, fake_harness, plugin
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.diff import FileChange
from pytest_reeval.spec.backend import ProgramLayer
from pytest_reeval.testing.conversation import converse
from pytest_reeval.testing.sandbox_conformance import SandboxConformance

TOOL = ProgramLayer(
    folder="/opt/tool",
    test="false",
    title="the tool 1.0.0 CLI",
    run=(),
    program="tool",
    package="t",
    version="1.0.0",
)
NOBODY = 65534


@pytest.fixture
def backend(bubblewrap_works):
    return bubblewrap()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(path, script)` writes a program below a home, and links it from ~/.local/bin."""
    on_path = tmp_path / ".local/bin"
    on_path.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{on_path}:{os.environ['PATH']}")

    def install(path, script):
        program = tmp_path / path
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(script)
        program.chmod(0o755)
        if program.parent != on_path:
            (on_path / program.name).symlink_to(program)

    return install


@pytest.fixture
async def isolated(start, backend, sh):
    """Shown to reach no process of the host, and no file of it but its own, before any damage."""
    sandbox = await start(backend)
    for name in ("pid", "mnt", "net", "ipc"):
        link = f"/proc/self/ns/{name}"
        assert (await sh(sandbox, f"readlink {link}")).strip() != os.readlink(link)
    mounts = [line.split() for line in (await sh(sandbox, "cat /proc/self/mountinfo")).splitlines()]
    in_memory = {"tmpfs", "devtmpfs", "devpts", "proc"}
    writable = [m for m in mounts if m[5].startswith("rw") and m[-3] not in in_memory]
    assert all("/reeval-sandbox-" in mount[3] for mount in writable)
    assert await sh(sandbox, "id -u") == "10001\n"
    return sandbox


class TestConformance(SandboxConformance):
    pass


async def test_the_agent_is_placed_as_in_a_container(isolated, sh):
    assert (isolated.workspace, isolated.home) == ("/reeval/workspace", "/home/reeval")
    assert (await sh(isolated, "id")).startswith("uid=10001(reeval) gid=10001(reeval) ")
    rights = await sh(isolated, "grep -E '^(Cap(Prm|Eff|Amb)|NoNewPrivs)' /proc/self/status")
    assert rights.split()[1::2] == ["0" * 16] * 3 + ["1"]
    await sh(isolated, "touch /tmp/a /var/tmp/b /dev/shm/c; getent hosts $(uname -n)")
    for path in ("/x", "/usr/x", "/etc/passwd", "/reeval/x", "/dev/x"):
        assert (await isolated.exec(["touch", path])).exit_code != 0, path


async def test_the_hosts_files_and_variables_are_not_there(isolated, sh):
    assert await sh(isolated, "ls -A /home /tmp") == "/home:\nreeval\n\n/tmp:\n"
    for path in (__file__, "/root", "/run", "/var/run", "/etc/shadow", "/etc/environment"):
        assert (await isolated.exec(["test", "-e", path])).exit_code == 1, path
    names = {
        line.partition("=")[0] for line in (await isolated.exec("env")).stdout.decode().split()
    }
    assert names <= {"HOME", "LANG", "LC_CTYPE", "LOGNAME", "PATH", "PWD", "TMPDIR", "USER", "_"}


async def test_a_project_among_the_systems_folders_is_hidden(start, backend, host, sh):
    project = Path("/usr/share/doc")
    assert any(project.iterdir())
    sandbox = await start(
        backend, await backend.prepare([], dataclasses.replace(host, root=project))
    )
    assert await sh(sandbox, f"ls -A {project}") == ""


async def test_the_supervisor_is_out_of_reach(isolated, sh):
    await sh(isolated, "grep -q supervisor /proc/1/cmdline")
    await isolated.exec("for s in INT TERM HUP QUIT SEGV STOP KILL; do kill -$s 1; done")
    for path in ("/proc/1/mem", "/proc/1/environ", "/proc/1/fd/2", "/proc/1/root/etc/hosts"):
        assert b"Permission denied" in (await isolated.exec(["cat", path])).stderr, path
        assert await isolated.read(path) is None
    assert await isolated.read("/proc/self/mem") is None


@pytest.mark.parametrize(
    "damage",
    [
        "kill -9 -1",
        "rm -rf /reeval /home /tmp /dev /etc /opt ../*/*",
        "chmod -R u+rwx /reeval; find /reeval -delete",
        "chmod -R 000 /reeval/* ~",
        "mv /reeval/private ~; mv /reeval /moved",
    ],
    ids=["kill all", "rm", "find", "chmod", "mv"],
)
async def test_checks_still_run_after_the_agent_does_damage(isolated, sh, damage):
    await isolated.write({"old": b"was here\n"})
    before = await isolated.mark()
    await isolated.exec(f"rm old; {damage}")
    await isolated.write({"new": b"passed\n"})
    assert await sh(isolated, "touch ~/x /tmp/x; cat new") == "passed\n"
    diff = await isolated.diff([(before, await isolated.mark())])
    assert diff.files == (FileChange("new", "added"), FileChange("old", "deleted"))
    assert "-was here" in diff.patch


@pytest.mark.parametrize(("egress", "reaches"), [("proxy", False), ("allow-all", True)])
async def test_only_allow_all_has_the_hosts_network(backend, tmp_path, egress, reaches):
    environment = Environment("net", egress=egress)
    async with (
        await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server,
        converse(fake_harness(), backend, environment, root=tmp_path),
        converse(fake_harness(), backend, environment, root=tmp_path) as second,
    ):
        client = f"import socket; socket.create_connection({server.sockets[0].getsockname()})"
        done = await second.ready.sandbox.exec(["python3", "-c", client])
    assert (done.exit_code == 0) is reaches


async def test_programs_in_the_home_come_alone(start, backend, host, said, install, sh):
    nvm = ".nvm/versions/node/v22"
    install(f"{nvm}/bin/node", '#!/bin/sh\necho "own node: $(tail -n 1 "$1")"')
    install(f"{nvm}/lib/node_modules/@a/t/bin/tool", "#!/usr/bin/env node\n2.0.0")
    for neighbour in (".local/bin/other", f"{nvm}/bin/more", f"{nvm}/lib/node_modules/@a/u/most"):
        install(neighbour, "")
    image = await backend.prepare([TOOL], host)
    assert said == ['bubblewrap() runs this machine\'s "own node: 2.0.0", not the tool 1.0.0 CLI']
    assert str(host.root) not in image
    frozen = await (await start(backend, image)).freeze()
    sandbox = await start(backend, frozen)
    await backend.discard(frozen)
    assert await sh(sandbox, "tool") == "own node: 2.0.0\n"
    files = await sh(sandbox, "find /opt /home /tmp -type f ! -path '*/programs/np[mx]/*'")
    assert {Path(file).name for file in files.split()} == {"node", "tool"}
    assert (await sandbox.exec('touch "$(command -v tool)"')).exit_code != 0


async def test_a_cli_that_is_missing_or_a_shim_is_refused(backend, host, install):
    with pytest.raises(ReevalError, match=r'"tool" is not on its PATH.*t@1\.0\.0') as raised:
        await backend.prepare([TOOL], host)
    assert raised.value.code is Code.UNSUPPORTED
    install(".local/bin/tool", "#!/bin/sh\nexec ~/.manager/run tool")
    with pytest.raises(ReevalError, match=r"bin/tool does not run .*\.manager/run.* shims"):
        await backend.prepare([TOOL], host)


async def test_a_plugins_build_is_refused(backend, tmp_path, install):
    install(".local/bin/claude", "#!/bin/sh\necho 1")
    (tmp_path / "kit/.claude-plugin").mkdir(parents=True)
    (tmp_path / "kit/.claude-plugin/plugin.json").write_text('{"name": "kit"}')
    environment = Environment("e", plugins=[plugin.local(tmp_path / "kit", build="make")])
    with pytest.raises(ReevalError, match="the build of the kit plugin needs one") as raised:
        async with converse(claude_code("claude-sonnet-4-5"), backend, environment, root=tmp_path):
            pass
    assert raised.value.code is Code.UNSUPPORTED


async def test_it_needs_linux_and_bwrap(host, monkeypatch):
    monkeypatch.setenv("PATH", str(host.root))
    for platform, complaint in (("darwin", "only on Linux"), ("linux", "the package bubblewrap")):
        monkeypatch.setattr(sys, "platform", platform)
        with pytest.raises(ReevalError, match=complaint):
            await bubblewrap().prepare([], host)


@pytest.mark.parametrize(
    ("machine", "fix"),
    [
        (["--unshare-user", "--disable-userns", "--uid", "1000"], "Allow user namespaces"),
        (["--ro-bind", "/dev/null", "/usr/bin/git"], "Install the system's git"),
    ],
    ids=["namespaces", "git"],
)
def test_the_probe_names_what_a_machine_lacks(backend, machine, fix):
    probe = "import pytest_reeval; pytest_reeval.bubblewrap().diagnose()"
    command = ["bwrap", "--dev-bind", "/", "/", *machine, sys.executable, "-c", probe]
    complaint = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "cannot start a sandbox here" in complaint
    assert fix in complaint


async def test_a_killed_host_leaves_nothing(backend, killed_host):
    await killed_host("bubblewrap")


def test_all_of_this_as_an_ordinary_user(backend, pytestconfig):
    if os.geteuid() != 0:
        pytest.skip("the other tests have just done so")
    # Root's Python may lie in a folder that others cannot enter, so the user gets a view of it.
    needed = {Path(sys.base_prefix), Path(sys.prefix), pytestconfig.rootpath}
    closed = {f for path in needed for f in path.parents if not f.stat().st_mode & 0o001}
    view = []
    for path in sorted(needed | closed):  # Outermost first, or a mount would hide those under it.
        view += ["--tmpfs", path] if path in closed else ["--dir", path, "--ro-bind", path, path]
    become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, NOBODY, NOBODY)
        done = subprocess.run(
            [
                *("bwrap", "--dev-bind", "/", "/", *view, "--cap-add", "ALL", *become),
                *(
                    "--inh-caps=-all",
                    sys.executable,
                    "-m",
                    "pytest",
                    "-pno:cacheprovider",
                    __file__,
                ),
            ],
            env={"PATH": os.defpath, "HOME": home, "TMPDIR": home, "REEVAL_TEST_REQUIRE_ALL": "1"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed, 1 skipped" in done.stdout
